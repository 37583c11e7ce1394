// The little that an executor reads and changes in a shader.
#pragma once

#include "data.h"

namespace vkd {

struct Spirv {
  explicit Spirv(const Bytes& bytes);

  uint64_t workgroup_threads() const;
  // Asks the driver to keep NaN, infinity and signed zero, as shaders/float_controls.py does.
  void preserve_special_floats();

  std::vector<uint32_t> words;
};

}  // namespace vkd
