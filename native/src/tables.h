// FlatBuffers are verified, and then unpacked into the plain structs that flatc generates, whose names end in T.
#pragma once

#include <flatbuffers/flatbuffers.h>

#include "data.h"
#include "error.h"

// The verifier does not check that a vector of 64-bit numbers is aligned, so those are read as if they were not.
template <typename Number>
struct UnalignedElements {
  using return_type = Number;
  using mutable_return_type = Number;
  static constexpr size_t element_stride = sizeof(Number);
  static Number Read(const uint8_t* elements, size_t index) {
    Number number = 0;
    std::memcpy(&number, elements + index * element_stride, element_stride);
    return number;
  }
};
template <>
struct flatbuffers::IndirectHelper<int64_t> : UnalignedElements<int64_t> {};
template <>
struct flatbuffers::IndirectHelper<uint64_t> : UnalignedElements<uint64_t> {};

namespace vkd {

template <typename Table>
using Tables = std::vector<std::unique_ptr<Table>>;

template <typename Root>
Root unpack(const Bytes& bytes, const char* identifier) {
  using Table = typename Root::TableType;
  constexpr flatbuffers::uoffset_t kMaxDepth = 16;
  check_file(bytes.size() < FLATBUFFERS_MAX_BUFFER_SIZE, "its tables are too large");
  const auto max_tables = static_cast<flatbuffers::uoffset_t>(bytes.size() / sizeof(flatbuffers::uoffset_t));
  flatbuffers::Verifier verifier(bytes.data(), bytes.size(), kMaxDepth, max_tables);
  check_file(verifier.VerifyBuffer<Table>(identifier), "its tables are inconsistent");
  Root root;
  flatbuffers::GetRoot<Table>(bytes.data())->UnPackTo(&root);
  return root;
}

inline void check_version(const char* what, uint32_t version, uint32_t newest) {
  if (version <= newest) return;
  fail(VKD_BAD_FILE, {"the ", what, " has format version ", version, ", and this library reads up to ", newest,
                      ". Upgrade vkdelegate"});
}

// For an index that comes from a file.
template <typename Items>
auto& item_at(Items& items, int64_t index) {
  check_file(static_cast<uint64_t>(index) < items.size(), "it refers to a missing part");
  return items[static_cast<size_t>(index)];
}

}  // namespace vkd
