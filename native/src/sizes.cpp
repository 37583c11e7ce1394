#include "sizes.h"

#include <algorithm>
#include <map>

namespace vkd {
namespace {

enum Opcode : int64_t { kConstant, kSymbol, kAdd, kMultiply, kFloorDivide, kMinimum };

constexpr int kMostGuesses = 1 << 22;

// Unsigned, since only a damaged plan overflows, and that must not be undefined.
int64_t add(uint64_t a, uint64_t b) { return static_cast<int64_t>(a + b); }
int64_t subtract(uint64_t a, uint64_t b) { return static_cast<int64_t>(a - b); }
int64_t multiply(uint64_t a, uint64_t b) { return static_cast<int64_t>(a * b); }

// One program for each size that `sizes` leaves.
std::vector<Sizes> split(const Sizes& sizes) {
  std::vector<Sizes> stack;
  for (size_t n = 0; n < sizes.size(); n += 2) {
    Sizes top;
    if (sizes[n] <= kSymbol) {
      stack.emplace_back();
    } else {
      top = std::move(stack.back());
      stack.pop_back();
    }
    top.insert(top.end(), {sizes[n], sizes[n + 1]});
    stack.back().insert(stack.back().end(), top.begin(), top.end());
  }
  return stack;
}

bool is_linear_in(const Sizes& size, size_t symbol) {
  int uses = 0;
  for (size_t n = 0; n < size.size(); n += 2) {
    if (size[n] > kMultiply) return false;
    uses += size[n] == kSymbol && size[n + 1] == static_cast<int64_t>(symbol);
  }
  return uses == 1;
}

struct Equation {
  Sizes size;
  int64_t actual;
  size_t input;
  std::set<size_t> symbols;
};

struct Solver {
  const Plan& plan;
  Symbols symbols = Symbols(plan.symbols.size());
  int guesses = 0;

  // Gives the unknowns values, within their bounds, at which the equation holds.
  bool satisfy(const Equation& equation, std::vector<size_t> unknowns) {
    const auto size = [&] { return evaluate(equation.size, symbols)[0]; };
    if (unknowns.empty()) return size() == equation.actual;
    const auto& bounds = *plan.symbols[unknowns.back()];
    int64_t& value = symbols[unknowns.back()];
    if (unknowns.size() == 1 && is_linear_in(equation.size, unknowns.back())) {
      value = 0;
      const int64_t intercept = size();
      value = 1;
      const int64_t slope = subtract(size(), intercept);
      value = slope ? floor_divide(subtract(equation.actual, intercept), slope) : bounds.low;
      return bounds.low <= value && value <= bounds.high && size() == equation.actual;
    }
    unknowns.pop_back();
    for (value = bounds.low; ++guesses < kMostGuesses; ++value) {
      if (satisfy(equation, unknowns)) return true;
      if (value == bounds.high) break;
    }
    return false;
  }
};

std::string mismatch(const Plan& plan, const Port& port, const Tensor& input) {
  if (!port.equals.empty() && input.dtype == VKD_INT64 && input.shape.empty()) {
    const auto [low, high] = bounds_of(port.equals, plan);
    return wrong_input(port.name, text({"an integer in ", low[0], "..", high[0]}), input.first<int64_t>());
  }
  const auto [low, high] = bounds_of(port.shape, plan);
  return wrong_input(port.name, describe(dtype_named(port.dtype), low, high), describe(input));
}

}  // namespace

int64_t floor_divide(int64_t dividend, int64_t divisor) {
  if (divisor == 0 || divisor == -1) return multiply(dividend, divisor);
  return dividend / divisor - (dividend % divisor != 0 && (dividend < 0) != (divisor < 0));
}

Shape evaluate(const Sizes& sizes, const Symbols& symbols) {
  Shape stack;
  for (size_t n = 0; n < sizes.size(); n += 2) {
    const int64_t opcode = sizes[n], operand = item_at(sizes, static_cast<int64_t>(n) + 1);
    if (opcode == kConstant || opcode == kSymbol) {
      stack.push_back(opcode == kSymbol ? item_at(symbols, operand) : operand);
      continue;
    }
    check_file(kAdd <= opcode && opcode <= kMinimum && stack.size() >= 2, "a size cannot be read");
    const int64_t upper = stack.back();
    stack.pop_back();
    int64_t& lower = stack.back();
    if (opcode == kAdd) lower = add(lower, upper);
    if (opcode == kMultiply) lower = multiply(lower, upper);
    if (opcode == kFloorDivide) lower = floor_divide(lower, upper);
    if (opcode == kMinimum) lower = std::min(lower, upper);
  }
  return stack;
}

bool are_not_negative(const Sizes& margins, const Symbols& symbols) {
  const Shape values = evaluate(margins, symbols);
  return std::all_of(values.begin(), values.end(), [](int64_t value) { return value >= 0; });
}

std::set<size_t> symbols_in(const Sizes& sizes) {
  std::set<size_t> symbols;
  for (size_t n = 0; n < sizes.size(); n += 2) {
    if (sizes[n] == kSymbol) symbols.insert(static_cast<size_t>(sizes[n + 1]));
  }
  return symbols;
}

Symbols upper_bounds(const Plan& plan) {
  Symbols symbols;
  for (const auto& symbol : plan.symbols) symbols.push_back(symbol->high);
  return symbols;
}

std::pair<Shape, Shape> bounds_of(const Sizes& sizes, const Plan& plan) {
  Symbols lower_bounds;
  for (const auto& symbol : plan.symbols) lower_bounds.push_back(symbol->low);
  Shape low = evaluate(sizes, lower_bounds), high = evaluate(sizes, upper_bounds(plan));
  for (size_t n = 0; n < low.size(); ++n) {
    if (low[n] > high[n]) std::swap(low[n], high[n]);
  }
  return {low, high};
}

std::optional<Symbols> solve(const Plan& plan, const std::vector<Tensor>& inputs, std::string* problem) {
  const auto refuse = [&](size_t input, const char* fix) {
    if (problem) *problem = mismatch(plan, *plan.inputs[input], inputs[input]) + fix;
    return std::nullopt;
  };
  // Those with the fewest symbols first: once they are solved, one such as `a * b + 1` has a single unknown left.
  std::multimap<size_t, Equation> equations;
  for (size_t n = 0; n < inputs.size(); ++n) {
    const Port& port = *plan.inputs[n];
    std::vector<Sizes> sizes = split(port.shape);
    Shape actual = inputs[n].shape;
    if (inputs[n].dtype != dtype_named(port.dtype) || actual.size() != sizes.size()) return refuse(n, ". Convert it");
    if (!port.equals.empty()) {
      sizes = {port.equals};
      actual = {inputs[n].first<int64_t>()};
    }
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const std::set<size_t> symbols = symbols_in(sizes[axis]);
      equations.emplace(symbols.size(), Equation{sizes[axis], actual[axis], n, symbols});
    }
  }

  Solver solver{plan};
  std::set<size_t> known;
  for (const auto& [count, equation] : equations) {
    std::vector<size_t> unknowns;
    for (const size_t symbol : equation.symbols) {
      if (known.insert(symbol).second) unknowns.push_back(symbol);
    }
    if (solver.satisfy(equation, unknowns)) continue;
    return refuse(equation.input, count && unknowns.empty()
                                      ? ". Its sizes must agree with those of the other inputs"
                                      : ". Change it, or export with bounds that allow this size");
  }
  return solver.symbols;
}

}  // namespace vkd
