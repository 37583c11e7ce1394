// The little that an executor reads and changes in a shader. Numbers are those of the SPIR-V specification.
#pragma once

#include "data.h"

namespace vkd {

class Spirv {
 public:
  using Words = std::vector<uint32_t>;
  Words words;

  explicit Spirv(const Bytes& bytes) : words(bytes.size() / sizeof(uint32_t)) {
    check_file(words.size() > kHeaderWords, "a shader is missing");
    std::memcpy(words.data(), bytes.data(), words.size() * sizeof(uint32_t));
  }

  uint64_t workgroup_threads() const {
    for (const auto& [end, operands] : find_all(kExecutionMode, 5)) {
      if (operands[1] == kLocalSize) return uint64_t{operands[2]} * operands[3] * operands[4];
    }
    return 1;
  }

  // Asks the driver to keep NaN, infinity and signed zero, as shaders/float_controls.py does.
  // A module lists its capabilities, then its extensions, and later its entry point and that one's modes.
  void preserve_special_floats() {
    const auto capabilities = find_all(kCapability, 1), entries = find_all(kEntryPoint, 2);
    check_file(!capabilities.empty() && !entries.empty(), "a shader has no entry point");
    for (const Instruction& capability : capabilities) {
      if (capability.operands[0] == kPreserveCapability) return;
    }
    constexpr char kName[24] = "SPV_KHR_float_controls";
    Words name(sizeof kName / sizeof(uint32_t));
    std::memcpy(name.data(), kName, sizeof kName);
    insert(entries[0].end, kExecutionMode, {entries[0].operands[1], kPreserveMode, 32});
    insert(capabilities.back().end, kExtension, name);
    insert(capabilities.back().end, kCapability, {kPreserveCapability});
  }

 private:
  static constexpr ptrdiff_t kHeaderWords = 5;
  static constexpr uint32_t kExtension = 10, kEntryPoint = 15, kExecutionMode = 16, kCapability = 17;
  static constexpr uint32_t kLocalSize = 17, kPreserveCapability = 4466, kPreserveMode = 4461;

  struct Instruction {
    ptrdiff_t end;
    Words operands;
  };

  std::vector<Instruction> find_all(uint32_t opcode, size_t least_operands) const {
    std::vector<Instruction> found;
    for (auto at = words.begin() + kHeaderWords; at != words.end();) {
      const auto length = static_cast<ptrdiff_t>(*at >> 16);
      check_file(length && length <= words.end() - at, "a shader is cut short");
      if ((*at & 0xFFFF) == opcode && static_cast<size_t>(length) > least_operands) {
        found.push_back({at + length - words.begin(), {at + 1, at + length}});
      }
      at += length;
    }
    return found;
  }

  void insert(ptrdiff_t position, uint32_t opcode, Words operands) {
    operands.insert(operands.begin(), static_cast<uint32_t>(operands.size() + 1) << 16 | opcode);
    words.insert(words.begin() + position, operands.begin(), operands.end());
  }
};

}  // namespace vkd
