#include "tensor.h"

#include <algorithm>

namespace vkd {
namespace {

struct Dtype {
  vkd_dtype code;
  const char* name;
  size_t size;
};
constexpr Dtype kDtypes[] = {
    {VKD_BOOL, "bool", 1},         {VKD_UINT8, "uint8", 1},         {VKD_INT8, "int8", 1},
    {VKD_UINT16, "uint16", 2},     {VKD_INT16, "int16", 2},         {VKD_UINT32, "uint32", 4},
    {VKD_INT32, "int32", 4},       {VKD_UINT64, "uint64", 8},       {VKD_INT64, "int64", 8},
    {VKD_FLOAT16, "float16", 2},   {VKD_FLOAT32, "float32", 4},     {VKD_FLOAT64, "float64", 8},
    {VKD_BFLOAT16, "bfloat16", 2}, {VKD_COMPLEX64, "complex64", 8},
};

Dtype find_dtype(vkd_dtype code) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.code == code) return dtype;
  }
  return {VKD_NONE, "none", 0};
}

}  // namespace

const char* dtype_name(vkd_dtype dtype) { return find_dtype(dtype).name; }
size_t dtype_size(vkd_dtype dtype) { return find_dtype(dtype).size; }

vkd_dtype dtype_named(const std::string& name) {
  for (const Dtype& dtype : kDtypes) {
    if (name == dtype.name) return dtype.code;
  }
  return VKD_NONE;
}

uint64_t Tensor::bytes() const {
  uint64_t product = dtype_size(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || (size && product > UINT64_MAX / size)) return UINT64_MAX;
    product *= size;
  }
  return product;
}

Tensor Tensor::allocate(vkd_dtype dtype, Shape shape) {
  Tensor tensor{dtype, std::move(shape)};
  if (tensor.bytes() > PTRDIFF_MAX) throw std::bad_alloc();
  tensor.owner = std::make_shared<Bytes>(tensor.bytes());
  tensor.data = tensor.owner->data();
  return tensor;
}

Tensor Tensor::copy() const {
  Tensor copy = allocate(dtype, shape);
  store_in_order(*this, {}, copy.data);
  return copy;
}

std::string describe(vkd_dtype dtype, const Shape& low, const Shape& high) {
  std::vector<std::string> sizes;
  for (size_t n = 0; n < low.size(); ++n) {
    sizes.push_back(low[n] == high[n] ? text({low[n]}) : text({low[n], "..", high[n]}));
  }
  return text({dtype_name(dtype), "[", join(sizes, ", "), "]"});
}

void store_in_order(const Tensor& tensor, const DimOrder& order, void* stored) {
  const size_t bytes = tensor.bytes(), element = dtype_size(tensor.dtype);
  if (!bytes) return;
  if (std::is_sorted(order.begin(), order.end())) return void(std::memcpy(stored, tensor.data, bytes));
  Shape strides(order.size()), index(order.size());
  auto stride = static_cast<int64_t>(element);
  for (size_t n = order.size(); n--;) {
    strides[order[n]] = stride;
    stride *= tensor.shape[order[n]];
  }
  for (size_t from = 0, to = 0; from < bytes; from += element) {
    std::memcpy(static_cast<uint8_t*>(stored) + to, static_cast<uint8_t*>(tensor.data) + from, element);
    for (size_t axis = order.size(); axis--;) {
      to += strides[axis];
      if (++index[axis] < tensor.shape[axis]) break;
      to -= strides[axis] * index[axis];
      index[axis] = 0;
    }
  }
}

// What is stored is itself row-major once its axes are listed in `order`, so the inverse order restores it.
Tensor to_row_major(Tensor stored, const DimOrder& order) {
  if (std::is_sorted(order.begin(), order.end())) return stored;
  Tensor tensor = Tensor::allocate(stored.dtype, stored.shape);
  DimOrder inverse(order.size());
  for (size_t n = 0; n < order.size(); ++n) {
    stored.shape[n] = tensor.shape[order[n]];
    inverse[order[n]] = static_cast<uint8_t>(n);
  }
  store_in_order(stored, inverse, tensor.data);
  return tensor;
}

}  // namespace vkd
