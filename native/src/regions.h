// Buffers and images, and the memory behind them.
#pragma once

#include "device.h"

namespace vkd {

enum class Placement {
  kDevice,
  kHostWrites,  // mapped, and on the device if it can be
  kHost,        // mapped, and cached if it can be: reading uncached memory is about ten times slower
};

// Part of a buffer, or else a whole image. The memory lasts while any region of it does.
struct Region {
  std::shared_ptr<Scope> owner;
  VkBuffer buffer{};
  uint64_t offset = 0;
  uint64_t size = 0;
  uint8_t* host = nullptr;  // its bytes, if they are mapped
  bool is_on_device = false;
  VkImage image{};
  VkImageView view{};

  int32_t* words() const { return reinterpret_cast<int32_t*>(host); }
  Region part(uint64_t start, uint64_t length) const {
    return {owner, buffer, offset + start, length, host ? host + start : nullptr, is_on_device};
  }
};

constexpr VkImageSubresourceRange kWholeImage = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

// One region for each size. They share a few large blocks, since a device may allow only 4,096 allocations.
std::vector<Region> allocate(const std::shared_ptr<Device>& device, const std::vector<uint64_t>& sizes,
                             Placement placement);

// `shape` is the words in a texel, then width, height and depth. Call Recording::prepare before its use.
Region create_image(const std::shared_ptr<Device>& device, const std::vector<uint32_t>& shape);

}  // namespace vkd
