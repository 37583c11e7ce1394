#pragma once

#include "data.h"

namespace vkd {

using Shape = std::vector<int64_t>;

// Dense and row-major. It keeps its data alive only if it has an owner.
struct Tensor {
  vkd_dtype dtype = VKD_NONE;
  Shape shape;
  void* data = nullptr;
  std::shared_ptr<Bytes> owner;

  uint64_t bytes() const;  // the largest number if the shape is impossible
  Tensor copy() const;
  static Tensor allocate(vkd_dtype dtype, Shape shape);

  template <typename Element>
  Element first() const {
    Element element{};
    std::memcpy(&element, data, sizeof element);
    return element;
  }
};

template <typename Element>
Tensor scalar(vkd_dtype dtype, Element value) {
  return Tensor{dtype, {}, &value}.copy();
}

const char* dtype_name(vkd_dtype dtype);
size_t dtype_size(vkd_dtype dtype);
vkd_dtype dtype_named(const std::string& name);

// Such as "int64[1, 1..128]".
std::string describe(vkd_dtype dtype, const Shape& low, const Shape& high);
inline std::string describe(const Tensor& tensor) { return describe(tensor.dtype, tensor.shape, tensor.shape); }

inline std::string wrong_input(const std::string& input, const Phrase& expected, const Phrase& actual) {
  return text({"input '", input, "' must be ", expected, ", but is ", actual});
}

// ExecuTorch may keep a tensor with its axes in another order, which lists them from the outermost.
using DimOrder = std::vector<uint8_t>;
Tensor to_row_major(Tensor stored, const DimOrder& order);
void store_in_order(const Tensor& tensor, const DimOrder& order, void* stored);

}  // namespace vkd
