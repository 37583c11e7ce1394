#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace vkd {

using Bytes = std::vector<uint8_t>;

// A range of a file or of memory, which any thread may read. A file is read and not mapped, so that it takes no memory
// or address space, and cannot kill the process by shrinking.
class Data {
 public:
  Data() = default;
  static Data of_file(const std::string& path);
  static Data of_memory(const void* start, size_t size, const std::shared_ptr<void>& owner = nullptr);
  static Data of_bytes(Bytes bytes);

  uint64_t size() const { return size_; }
  Data part(uint64_t offset, uint64_t size) const;
  Data from(uint64_t offset) const { return part(offset, size_ - offset); }
  bool has_at(uint64_t offset, const std::string& expected) const;
  void read(void* destination) const;
  Bytes bytes() const;

  template <typename Number>
  Number number_at(uint64_t offset) const {
    Number number{};
    part(offset, sizeof number).read(&number);
    return number;
  }

 private:
  using Reader = std::function<void(uint64_t offset, size_t size, void* destination)>;
  Data(Reader reader, uint64_t size) : reader_(std::move(reader)), size_(size) {}

  Reader reader_;
  uint64_t offset_ = 0;
  uint64_t size_ = 0;
};

}  // namespace vkd
