#include "npy.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kHeaderAlignment = 64;

const std::map<std::string, vkd_dtype>& dtypes() {
  static const std::map<std::string, vkd_dtype> by_code = {
      {"b1", VKD_BOOL},    {"u1", VKD_UINT8},   {"i1", VKD_INT8},     {"u2", VKD_UINT16}, {"i2", VKD_INT16},
      {"u4", VKD_UINT32},  {"i4", VKD_INT32},   {"u8", VKD_UINT64},   {"i8", VKD_INT64},  {"f2", VKD_FLOAT16},
      {"f4", VKD_FLOAT32}, {"f8", VKD_FLOAT64}, {"c8", VKD_COMPLEX64}};
  return by_code;
}

// What the header has between `open` and `close`, after `key`.
std::string field(const std::string& header, const std::string& key, char open, char close) {
  const size_t at = header.find("'" + key + "'");
  const size_t start = at == std::string::npos ? at : header.find(open, at + key.size() + 2);
  return start == std::string::npos ? "" : header.substr(start + 1, header.find(close, start + 1) - start - 1);
}

std::vector<char> from_column_major(const Array& array) {
  const size_t element = vkd_dtype_size(array.dtype), count = array.data.size() / element;
  std::vector<char> rows(array.data.size());
  for (size_t n = 0; n < count; ++n) {
    size_t rest = n, position = 0;
    for (const int64_t size : array.shape) {
      position = position * size + rest % size;
      rest /= size;
    }
    std::memcpy(&rows[position * element], &array.data[n * element], element);
  }
  return rows;
}

void round_to_bfloat16(Array& array) {
  for (size_t n = 0; n < array.data.size() / sizeof(float); ++n) {
    uint32_t bits = 0;
    std::memcpy(&bits, &array.data[n * sizeof bits], sizeof bits);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    const auto rounded = static_cast<uint16_t>(is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    std::memcpy(&array.data[n * sizeof rounded], &rounded, sizeof rounded);
  }
  array.data.resize(array.data.size() / 2);
  array.dtype = VKD_BFLOAT16;
}

std::string header_of(const vkd_tensor& tensor) {
  const vkd_dtype dtype = tensor.dtype == VKD_BFLOAT16 ? VKD_FLOAT32 : tensor.dtype;
  std::string header = "{'descr': '<";
  for (const auto& [code, known] : dtypes()) header += known == dtype ? code : "";
  header += "', 'fortran_order': False, 'shape': (";
  for (size_t axis = 0; axis < tensor.rank; ++axis) header += std::to_string(tensor.shape[axis]) + ",";
  header += ")}";
  constexpr size_t kVersionAndLength = 4;
  while ((kMagic.size() + kVersionAndLength + header.size() + 1) % kHeaderAlignment) header += ' ';
  header += '\n';
  return std::string(kMagic) + '\1' + '\0' + static_cast<char>(header.size()) + static_cast<char>(header.size() >> 8) +
         header;
}

}  // namespace

vkd_tensor Array::tensor() {
  vkd_tensor result{dtype, shape.size(), {}, data.data(), data.size()};
  std::copy(shape.begin(), shape.end(), result.shape);
  return result;
}

Array read_npy(const std::string& path, vkd_dtype wanted) {
  std::ifstream file(fs::u8path(path), std::ios::binary);
  if (!file || !fs::is_regular_file(fs::u8path(path)))
    throw std::runtime_error("cannot read " + path + ". Check the path");
  const uint64_t file_size = fs::file_size(fs::u8path(path));
  const auto require = [&](bool is_sound) {
    if (!is_sound)
      throw std::runtime_error(path + " is not a whole .npy file of real numbers. Write one with numpy.save");
  };
  const auto read = [&](uint64_t size) {
    require(size <= file_size);
    std::vector<char> bytes(size);
    require(file.read(bytes.data(), static_cast<std::streamsize>(size)).good());
    return bytes;
  };
  const std::vector<char> start = read(kMagic.size() + 2);
  require(std::equal(kMagic.begin(), kMagic.end(), start.begin()));
  const size_t length_bytes = start[kMagic.size()] == 1 ? 2 : 4;  // by the version
  uint32_t length = 0;
  std::memcpy(&length, read(length_bytes).data(), length_bytes);
  const std::vector<char> letters = read(length);
  const std::string header(letters.begin(), letters.end()), code = field(header, "descr", '\'', '\'');
  require(!code.empty() && dtypes().count(code.substr(1)));

  Array array{dtypes().at(code.substr(1))};
  const size_t element = vkd_dtype_size(array.dtype);
  uint64_t bytes = element;
  std::istringstream sizes(field(header, "shape", '(', ')'));
  for (int64_t size = 0; sizes >> size; sizes.ignore()) {
    require(size >= 0 && (!size || bytes <= UINT64_MAX / size) && array.shape.size() < VKD_MAX_RANK);
    array.shape.push_back(size);
    bytes *= size;
  }
  array.data = read(bytes);
  const size_t number_bytes = array.dtype == VKD_COMPLEX64 ? sizeof(float) : element;
  for (size_t at = 0; code[0] == '>' && at < bytes; at += number_bytes) {
    std::reverse(&array.data[at], &array.data[at] + number_bytes);
  }
  if (field(header, "fortran_order", ':', ',').find("True") != std::string::npos) array.data = from_column_major(array);
  if (wanted == VKD_BFLOAT16 && array.dtype == VKD_FLOAT32) round_to_bfloat16(array);
  return array;
}

void write_npy(const std::string& path, const vkd_tensor& tensor) {
  const fs::path partial = fs::u8path(path + ".partial");
  std::ofstream file(partial, std::ios::binary);
  file << header_of(tensor);
  const char* data = static_cast<const char*>(tensor.data);
  if (tensor.dtype == VKD_BFLOAT16) {
    for (size_t at = 0; at < tensor.bytes; at += 2) file.write("\0\0", 2).write(data + at, 2);
  } else {
    file.write(data, static_cast<std::streamsize>(tensor.bytes));
  }
  file.close();
  if (!file) {
    fs::remove(partial);
    throw std::runtime_error("cannot write " + path + ". Name a folder that can be written, on a disk with room");
  }
  fs::rename(partial, fs::u8path(path));
}
