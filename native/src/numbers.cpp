#include "numbers.h"

#include <cmath>
#include <map>

#include "sizes.h"

namespace vkd {
namespace {

constexpr double kBeyondIntegers = 0x1p63;

Tensor number(int64_t value) { return scalar(VKD_INT64, value); }
Tensor number(double value) { return scalar(VKD_FLOAT64, value); }
Tensor number(bool value) { return scalar(VKD_BOOL, value); }

void require(bool is_computable, const char* problem) {
  if (!is_computable) fail(VKD_BAD_ARGUMENT, {"the model cannot compute with these inputs: ", problem});
}

int64_t whole(double value) {
  require(std::fabs(value) < kBeyondIntegers, "an integer overflows");
  return static_cast<int64_t>(value);
}

// Refuses what Python's integers would hold, and 64 bits do not.
template <typename Number, typename Operation>
Number checked(Number a, Number b, Operation operation) {
  if (std::is_integral_v<Number>) whole(operation(static_cast<double>(a), static_cast<double>(b)) * (1 + 0x1p-50));
  return operation(a, b);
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

// The operands are floats if either is, and else integers.
template <typename Operation>
NumberOperator arithmetic(Operation operation) {
  return [operation](const Tensor& first, const Tensor& last) {
    const Tensor a = item(first), b = item(last);
    const bool is_real = a.dtype == VKD_FLOAT64 || b.dtype == VKD_FLOAT64;
    return is_real ? number(operation(value_of<double>(a), value_of<double>(b)))
                   : number(operation(value_of<int64_t>(a), value_of<int64_t>(b)));
  };
}

Tensor size_along(const Tensor& x, const Tensor& given_axis) {
  check_file(item(given_axis).dtype == VKD_INT64, "an axis is not an integer");
  const auto axis = item(given_axis).first<int64_t>();
  return number(item_at(x.shape, axis < 0 ? axis + static_cast<int64_t>(x.shape.size()) : axis));
}

Tensor count_elements(const Tensor& x) { return number(static_cast<int64_t>(Tensor{VKD_UINT8, x.shape}.bytes())); }

}  // namespace

NumberOperator find_number_operator(const std::string& name) {
  static const std::map<std::string, NumberOperator> operators = {
      {"aten::_local_scalar_dense", [](const Tensor& x, const Tensor&) { return item(x); }},
      {"aten::sym_numel", [](const Tensor& x, const Tensor&) { return count_elements(x); }},
      {"aten::sym_size.int", size_along},
      {"executorch_prim::add.Scalar", arithmetic([](auto a, auto b) { return checked(a, b, std::plus()); })},
      {"executorch_prim::sub.Scalar", arithmetic([](auto a, auto b) { return checked(a, b, std::minus()); })},
      {"executorch_prim::mul.Scalar", arithmetic([](auto a, auto b) { return checked(a, b, std::multiplies()); })},
      {"executorch_prim::neg.Scalar", arithmetic([](auto a, auto) { return checked(a, {-1}, std::multiplies()); })},
      {"executorch_prim::floordiv.Scalar", arithmetic([](auto a, auto b) { return quotient(a, b); })},
      {"executorch_prim::truediv.Scalar", arithmetic([](double a, double b) { return a / divisor(b); })},
      {"executorch_prim::mod.Scalar", arithmetic([](auto a, auto b) { return modulo(a, b); })},
      {"executorch_prim::eq.Scalar", arithmetic(std::equal_to())},
      {"executorch_prim::lt.Scalar", arithmetic(std::less())},
      {"executorch_prim::le.Scalar", arithmetic(std::less_equal())},
      {"executorch_prim::gt.Scalar", arithmetic(std::greater())},
      {"executorch_prim::ge.Scalar", arithmetic(std::greater_equal())},
      {"executorch_prim::sym_max.Scalar", arithmetic([](auto a, auto b) { return std::max(a, b); })},
      {"executorch_prim::sym_min.Scalar", arithmetic([](auto a, auto b) { return std::min(a, b); })},
      {"executorch_prim::sym_float.Scalar", arithmetic([](double a, double) { return a; })},
      {"executorch_prim::ceil.Scalar", arithmetic([](double a, double) { return whole(std::ceil(a)); })},
      {"executorch_prim::trunc.Scalar", arithmetic([](double a, double) { return whole(std::trunc(a)); })},
      {"executorch_prim::round.Scalar", arithmetic([](double a, double) { return whole(std::nearbyint(a)); })},
  };
  return operators.count(name) ? operators.at(name) : nullptr;
}

}  // namespace vkd
