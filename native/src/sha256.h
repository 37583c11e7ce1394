// SHA-256 (FIPS 180-4), which neither Android nor Windows offers to C in the same way as Linux.
#pragma once

#include <array>

#include "data.h"

namespace vkd {

using Digest = std::array<uint8_t, 32>;

class Sha256 {
 public:
  Sha256& add(const void* data, size_t size);
  Digest finish();

 private:
  std::array<uint32_t, 8> state_ = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                    0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  std::array<uint8_t, 64> block_{};
  uint64_t size_ = 0;
};

Digest sha256(const Bytes& bytes);
std::string hex(const Digest& digest);

// As in serialization/files.py. `what` names the contents, for the failure if their checksum is wrong.
Bytes with_checksum(Bytes bytes);
Bytes without_checksum(Bytes stored, const char* what);

}  // namespace vkd
