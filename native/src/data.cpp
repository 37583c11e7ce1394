#include "data.h"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "error.h"

namespace vkd {

Data Data::of_file(const std::string& path) {
  struct File {
    std::ifstream stream;
    std::mutex mutex;
  };
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(std::filesystem::u8path(path), error);
  if (error) fail(VKD_BAD_FILE, {"cannot read ", path, ": ", error.message(), ". Check the path"});
  const auto file = std::make_shared<File>();
  file->stream.open(std::filesystem::u8path(path), std::ios::binary);
  if (!file->stream) fail(VKD_BAD_FILE, {"cannot open ", path, ". Check its permissions"});

  const auto reader = [file](uint64_t offset, size_t count, void* destination) {
    const std::lock_guard lock(file->mutex);
    file->stream.clear();
    file->stream.seekg(static_cast<std::streamoff>(offset));
    if (!file->stream.read(static_cast<char*>(destination), static_cast<std::streamsize>(count))) {
      fail(VKD_BAD_FILE, {"the model's file was overwritten after it was opened. Open it again"});
    }
  };
  return {reader, size};
}

Data Data::of_memory(const void* start, size_t size, const std::shared_ptr<void>& owner) {
  const auto reader = [start, owner](uint64_t offset, size_t count, void* destination) {
    std::memcpy(destination, static_cast<const uint8_t*>(start) + offset, count);
  };
  return {reader, size};
}

Data Data::of_bytes(Bytes bytes) {
  const auto owner = std::make_shared<Bytes>(std::move(bytes));
  return of_memory(owner->data(), owner->size(), owner);
}

Data Data::part(uint64_t offset, uint64_t size) const {
  check_file(offset <= size_ && size <= size_ - offset, "it points past its own end");
  Data part = *this;
  part.offset_ += offset;
  part.size_ = size;
  return part;
}

bool Data::has_at(uint64_t offset, const std::string& expected) const {
  return offset + expected.size() <= size_ &&
         part(offset, expected.size()).bytes() == Bytes(expected.begin(), expected.end());
}

void Data::read(void* destination) const {
  if (size_) reader_(offset_, size_, destination);
}

Bytes Data::bytes() const {
  if (size_ > PTRDIFF_MAX) throw std::bad_alloc();
  Bytes bytes(size_);
  read(bytes.data());
  return bytes;
}

}  // namespace vkd
