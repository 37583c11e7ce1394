#include "regions.h"

namespace vkd {
namespace {

using Memory = vk::MemoryPropertyFlagBits;
constexpr vk::MemoryPropertyFlags kMapped = Memory::eHostVisible | Memory::eHostCoherent;
constexpr uint64_t kBlockBytes = 256 << 20;  // every device allows four times as much

std::array<vk::MemoryPropertyFlags, 2> flags_to_try(Placement placement) {
  if (placement == Placement::kDevice) return {Memory::eDeviceLocal, {}};
  return {kMapped | (placement == Placement::kHostWrites ? Memory::eDeviceLocal : Memory::eHostCached), kMapped};
}

void allocate_memory(const Device& device, Block& block, const vk::MemoryRequirements& needs, Placement placement) {
  for (const vk::MemoryPropertyFlags wanted : flags_to_try(placement)) {
    for (uint32_t n = 0; n < device.memory.memoryTypeCount; ++n) {
      const vk::MemoryType& type = device.memory.memoryTypes[n];
      if (!(needs.memoryTypeBits >> n & 1) || (type.propertyFlags & wanted) != wanted) continue;
      if (needs.size > device.memory.memoryHeaps[type.heapIndex].size) continue;
      try {
        block.memory = device.handle.allocateMemory({needs.size, n});
      } catch (const vk::SystemError&) {
        continue;  // a full heap, such as a small window of host-visible device memory, gives way to the next best
      }
      block.is_on_device = (type.propertyFlags & Memory::eDeviceLocal) || device.is_unified();
      return;
    }
  }
  fail(VKD_OUT_OF_MEMORY, {"the device has no memory for ", needs.size, " more bytes. ", kSaveMemory});
}

std::shared_ptr<Block> create_buffer(const Device& device, uint64_t size, Placement placement) {
  if (const uint64_t most = device.target.max_allocation; size > most) {
    fail(VKD_OUT_OF_MEMORY, {"a buffer needs ", size, " bytes, and the device allows ", most, ". ", kSaveMemory});
  }
  using Use = vk::BufferUsageFlagBits;
  auto block = std::make_shared<Block>();
  block->buffer = device.handle.createBuffer({{}, size, Use::eStorageBuffer | Use::eTransferSrc | Use::eTransferDst});
  allocate_memory(device, *block, block->buffer.getMemoryRequirements(), placement);
  block->buffer.bindMemory(*block->memory, 0);
  if (placement != Placement::kDevice) block->host = static_cast<uint8_t*>(block->memory.mapMemory(0, size));
  return block;
}

}  // namespace

void allocate(const Device& device, const std::vector<Region*>& regions, Placement placement) {
  for (auto first = regions.begin(), end = first; first != regions.end();) {
    uint64_t total = 0;
    for (; end != regions.end() && (end == first || total + (*end)->size <= kBlockBytes); ++end) {
      (*end)->offset = total;
      total += std::max<uint64_t>(((*end)->size + kBindingAlignment - 1) / kBindingAlignment, 1) * kBindingAlignment;
    }
    const std::shared_ptr<Block> block = create_buffer(device, total, placement);
    for (; first != end; ++first) (*first)->block = block;
  }
}

std::shared_ptr<Block> create_image(const Device& device, const std::vector<uint32_t>& shape) {
  const vk::Format format = shape[0] == 4 ? vk::Format::eR32G32B32A32Uint : vk::Format::eR32Uint;
  vk::ImageCreateInfo info({}, vk::ImageType::e3D, format, {shape[1], shape[2], shape[3]});
  info.setMipLevels(1).setArrayLayers(1).setUsage(vk::ImageUsageFlagBits::eStorage | vk::ImageUsageFlagBits::eSampled);
  auto block = std::make_shared<Block>();
  block->image = device.handle.createImage(info);
  allocate_memory(device, *block, block->image.getMemoryRequirements(), Placement::kDevice);
  block->image.bindMemory(*block->memory, 0);
  block->view = device.handle.createImageView({{}, *block->image, vk::ImageViewType::e3D, format, {}, kWholeImage});
  return block;
}

}  // namespace vkd
