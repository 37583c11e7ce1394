// Buffers and images, and the memory behind them.
#pragma once

#include "device.h"
#include "plan.h"

namespace vkd {

enum class Placement {
  kDevice,
  kHostWrites,  // mapped, and on the device if it can be
  kHost,        // mapped, and cached if it can be: reading uncached memory is about ten times slower
};

// One allocation, which holds a buffer or else an image.
struct Block {
  vk::raii::DeviceMemory memory = nullptr;
  vk::raii::Buffer buffer = nullptr;
  vk::raii::Image image = nullptr;
  vk::raii::ImageView view = nullptr;
  uint8_t* host = nullptr;  // its bytes, if they are mapped
  bool is_on_device = false;
};

// Part of a buffer, or else a whole image. The block lasts while any region of it does.
struct Region {
  uint64_t size = 0;
  std::shared_ptr<Block> block;
  uint64_t offset = 0;

  uint8_t* host() const { return block && block->host ? block->host + offset : nullptr; }
  int32_t* words() const { return reinterpret_cast<int32_t*>(host()); }
  Region part(uint64_t start, uint64_t length) const { return {length, block, offset + start}; }
};

constexpr vk::ImageSubresourceRange kWholeImage(vk::ImageAspectFlagBits::eColor, 0, 1, 0, 1);

// Gives each the memory for its size. They share a few large blocks, since a device may allow only 4,096 allocations.
void allocate(const Device& device, const std::vector<Region*>& regions, Placement placement);

// `shape` is the words in a texel, then width, height and depth. Call Recording::prepare before its use.
std::shared_ptr<Block> create_image(const Device& device, const std::vector<uint32_t>& shape);

}  // namespace vkd
