#include "numbers.h"

#include <cmath>
#include <map>

#include "error.h"
#include "sizes.h"
#include "tables.h"

namespace vkd {
namespace {

constexpr double kBeyondIntegers = 0x1p63;

Tensor number(int64_t value) { return scalar(VKD_INT64, value); }
Tensor number(double value) { return scalar(VKD_FLOAT64, value); }
Tensor number(bool value) { return scalar(VKD_BOOL, value); }

void require(bool is_computable, const char* problem) {
  if (!is_computable) fail(VKD_BAD_ARGUMENT, {"the model cannot compute with these inputs: ", problem});
}

Tensor whole(double value) {
  require(std::fabs(value) < kBeyondIntegers, "an integer overflows");
  return number(static_cast<int64_t>(value));
}

// Refuses what Python's integers would hold, and 64 bits do not.
template <typename Number, typename Operation>
Tensor checked(Number a, Number b, Operation operation) {
  if (std::is_integral_v<Number>) whole(operation(static_cast<double>(a), static_cast<double>(b)) * (1 + 0x1p-50));
  return number(operation(a, b));
}

template <typename Number>
Number divisor(Number value) {
  require(value != 0, "it divides by zero");
  return value;
}

int64_t quotient(int64_t a, int64_t b) { return floor_divide(a, divisor(b)); }
int64_t modulo(int64_t a, int64_t b) { return divisor(b) == -1 ? 0 : a % b + (a % b && (a < 0) != (b < 0) ? b : 0); }
double modulo(double a, double b) {
  const double rest = std::fmod(a, divisor(b));
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
double quotient(double a, double b) { return std::round((a - modulo(a, b)) / b); }

// An operator with one operand ignores the second.
template <typename Number>
const auto& arithmetic() {
  static const std::map<std::string, Tensor (*)(Number, Number)> operators = {
      {"add", [](Number a, Number b) { return checked(a, b, std::plus()); }},
      {"sub", [](Number a, Number b) { return checked(a, b, std::minus()); }},
      {"mul", [](Number a, Number b) { return checked(a, b, std::multiplies()); }},
      {"neg", [](Number a, Number) { return checked(a, Number{-1}, std::multiplies()); }},
      {"floordiv", [](Number a, Number b) { return number(quotient(a, b)); }},
      {"truediv", [](Number a, Number b) { return number(static_cast<double>(a) / divisor(b)); }},
      {"mod", [](Number a, Number b) { return number(modulo(a, b)); }},
      {"eq", [](Number a, Number b) { return number(a == b); }},
      {"lt", [](Number a, Number b) { return number(a < b); }},
      {"le", [](Number a, Number b) { return number(a <= b); }},
      {"gt", [](Number a, Number b) { return number(a > b); }},
      {"ge", [](Number a, Number b) { return number(a >= b); }},
      {"sym_max", [](Number a, Number b) { return number(std::max(a, b)); }},
      {"sym_min", [](Number a, Number b) { return number(std::min(a, b)); }},
      {"sym_float", [](Number a, Number) { return number(static_cast<double>(a)); }},
      {"ceil", [](Number a, Number) { return whole(std::ceil(a)); }},
      {"trunc", [](Number a, Number) { return whole(std::trunc(a)); }},
      {"round", [](Number a, Number) { return whole(std::nearbyint(a)); }},
  };
  return operators;
}

// "add" for "executorch_prim::add.Scalar".
std::string arithmetic_name(const std::string& name) {
  for (const auto& [short_name, function] : arithmetic<double>()) {
    if (name == "executorch_prim::" + short_name + ".Scalar") return short_name;
  }
  return "";
}

double from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double finite = exponent ? std::ldexp(fraction + 1024, exponent - 25) : std::ldexp(fraction, -24);
  const double special = fraction ? std::nan("") : HUGE_VAL;
  return std::copysign(exponent == 31 ? special : finite, bits >> 15 ? -1 : 1);
}

// The one element of a tensor, as Python's int, float or bool.
Tensor item(const Tensor& x) {
  require(x.bytes() && x.bytes() == dtype_size(x.dtype), "it needs a tensor of one element");
  switch (x.dtype) {  // clang-format off
    case VKD_BOOL: return number(x.first<uint8_t>() != 0);
    case VKD_UINT8: return number(int64_t{x.first<uint8_t>()});
    case VKD_INT8: return number(int64_t{x.first<int8_t>()});
    case VKD_UINT16: return number(int64_t{x.first<uint16_t>()});
    case VKD_INT16: return number(int64_t{x.first<int16_t>()});
    case VKD_UINT32: return number(int64_t{x.first<uint32_t>()});
    case VKD_INT32: return number(int64_t{x.first<int32_t>()});
    case VKD_FLOAT16: return number(from_half(x.first<uint16_t>()));
    case VKD_BFLOAT16: return item(scalar(VKD_FLOAT32, uint32_t{x.first<uint16_t>()} << 16));
    case VKD_FLOAT32: return number(double{x.first<float>()});
    case VKD_FLOAT64: return number(x.first<double>());
    default:  // clang-format on
      require(x.dtype == VKD_INT64 || x.first<int64_t>() >= 0, "an integer overflows");
      return number(x.first<int64_t>());
  }
}

template <typename Number>
Number value_of(const Tensor& x) {
  if (x.dtype == VKD_FLOAT64) return static_cast<Number>(x.first<double>());
  return static_cast<Number>(x.dtype == VKD_BOOL ? x.first<uint8_t>() : x.first<int64_t>());
}

}  // namespace

bool is_number_operator(const std::string& name) {
  return name == "aten::_local_scalar_dense" || name == "aten::sym_size.int" || name == "aten::sym_numel" ||
         !arithmetic_name(name).empty();
}

Tensor compute_number(const std::string& name, const std::vector<Tensor>& operands) {
  const Tensor& first = operands.front();
  if (name == "aten::_local_scalar_dense") return item(first);
  if (name == "aten::sym_numel") return number(static_cast<int64_t>(Tensor{VKD_UINT8, first.shape}.bytes()));
  const Tensor b = item(operands.back());
  if (name == "aten::sym_size.int") {
    check_file(b.dtype == VKD_INT64, "an axis is not an integer");
    const auto axis = b.first<int64_t>();
    return number(item_at(first.shape, axis < 0 ? axis + static_cast<int64_t>(first.shape.size()) : axis));
  }
  const Tensor a = item(first);
  if (a.dtype == VKD_FLOAT64 || b.dtype == VKD_FLOAT64) {
    return arithmetic<double>().at(arithmetic_name(name))(value_of<double>(a), value_of<double>(b));
  }
  return arithmetic<int64_t>().at(arithmetic_name(name))(value_of<int64_t>(a), value_of<int64_t>(b));
}

}  // namespace vkd
