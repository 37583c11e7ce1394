#pragma once

#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "error.h"

namespace vkd {

using Bytes = std::vector<uint8_t>;

// A range of a file or of memory, which any thread may read. A file is read and not mapped, so that it takes no memory
// or address space, and cannot kill the process by shrinking.
class Data {
 public:
  Data() = default;

  static Data of_file(const std::filesystem::path& path) {
    std::error_code error;
    const uint64_t size = std::filesystem::file_size(path, error);
    if (error) fail(VKD_BAD_FILE, {"cannot read ", path.u8string(), ": ", error.message(), ". Check the path"});
    const auto file = std::make_shared<std::ifstream>(path, std::ios::binary);
    if (!*file) fail(VKD_BAD_FILE, {"cannot open ", path.u8string(), ". Check its permissions"});
    const auto reader = [file, mutex = std::make_shared<std::mutex>()](uint64_t offset, size_t count, void* to) {
      const std::lock_guard lock(*mutex);
      file->clear();
      file->seekg(static_cast<std::streamoff>(offset));
      if (!file->read(static_cast<char*>(to), static_cast<std::streamsize>(count))) {
        fail(VKD_BAD_FILE, {"the model's file was overwritten after it was opened. Open it again"});
      }
    };
    return {reader, size};
  }

  static Data of_memory(const void* start, size_t size, const std::shared_ptr<void>& owner = nullptr) {
    const auto reader = [start, owner](uint64_t offset, size_t count, void* to) {
      std::memcpy(to, static_cast<const uint8_t*>(start) + offset, count);
    };
    return {reader, size};
  }

  static Data of_bytes(Bytes bytes) {
    const auto owner = std::make_shared<Bytes>(std::move(bytes));
    return of_memory(owner->data(), owner->size(), owner);
  }

  uint64_t size() const { return size_; }
  Data from(uint64_t offset) const { return part(offset, size_ - offset); }
  Data part(uint64_t offset, uint64_t size) const {
    check_file(offset <= size_ && size <= size_ - offset, "it points past its own end");
    return {reader_, size, offset_ + offset};
  }

  void read(void* to) const {
    if (size_) reader_(offset_, size_, to);
  }

  Bytes bytes() const {
    if (size_ > PTRDIFF_MAX) throw std::bad_alloc();
    Bytes bytes(size_);
    read(bytes.data());
    return bytes;
  }

  bool has_at(uint64_t offset, const std::string& expected) const {
    return offset + expected.size() <= size_ &&
           part(offset, expected.size()).bytes() == Bytes(expected.begin(), expected.end());
  }

 private:
  using Reader = std::function<void(uint64_t offset, size_t size, void* to)>;
  Data(Reader reader, uint64_t size, uint64_t offset = 0) : reader_(std::move(reader)), size_(size), offset_(offset) {}

  Reader reader_;
  uint64_t size_ = 0;
  uint64_t offset_ = 0;
};

}  // namespace vkd
