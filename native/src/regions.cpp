#include "regions.h"

#include <array>

#include "plan.h"

namespace vkd {
namespace {

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr uint64_t kBlockBytes = 256 << 20;  // every device allows four times as much

std::array<VkMemoryPropertyFlags, 2> flags_to_try(Placement placement) {
  if (placement == Placement::kDevice) return {kLocal, 0};
  if (placement == Placement::kHostWrites) return {kLocal | kMapped, kMapped};
  return {kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, kMapped};
}

// A full heap, such as a small window of host-visible device memory, falls through to the next best.
std::pair<VkDeviceMemory, VkMemoryPropertyFlags> allocate_memory(Scope& scope, const VkMemoryRequirements& needs,
                                                                 Placement placement) {
  Device& device = *scope.device;
  for (const VkMemoryPropertyFlags wanted : flags_to_try(placement)) {
    for (uint32_t n = 0; n < device.memory.memoryTypeCount; ++n) {
      const VkMemoryType& type = device.memory.memoryTypes[n];
      if (!(needs.memoryTypeBits >> n & 1) || (type.propertyFlags & wanted) != wanted) continue;
      if (needs.size > device.memory.memoryHeaps[type.heapIndex].size) continue;
      const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, needs.size, n};
      VkDeviceMemory memory{};
      if (scope.vk.AllocateMemory(device.handle, &info, nullptr, &memory) == VK_SUCCESS) {
        return {scope.adopt(scope.vk.FreeMemory, memory), type.propertyFlags};
      }
    }
  }
  fail(VKD_OUT_OF_MEMORY, {"the device has no memory for ", needs.size, " more bytes. ", kSaveMemory});
}

Region allocate_block(const std::shared_ptr<Device>& device, uint64_t size, Placement placement) {
  if (const uint64_t most = device->adapter.target.max_allocation; size > most) {
    fail(VKD_OUT_OF_MEMORY, {"a buffer needs ", size, " bytes, and the device allows ", most, ". ", kSaveMemory});
  }
  const Instance& vk = device->vk;
  Region block{std::make_shared<Scope>(device)};
  VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO};
  info.size = block.size = size;
  info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  block.buffer = block.owner->create(vk.CreateBuffer, vk.DestroyBuffer, info);
  VkMemoryRequirements needs{};
  vk.GetBufferMemoryRequirements(device->handle, block.buffer, &needs);
  const auto [memory, flags] = allocate_memory(*block.owner, needs, placement);
  device->check(vk.BindBufferMemory(device->handle, block.buffer, memory, 0), "bind memory");
  if (placement != Placement::kDevice) {
    void* host = nullptr;
    device->check(vk.MapMemory(device->handle, memory, 0, size, 0, &host), "map memory");
    block.host = static_cast<uint8_t*>(host);
  }
  block.is_on_device = (flags & kLocal) || device->adapter.is_unified();
  return block;
}

uint64_t padded(uint64_t size) {
  return std::max<uint64_t>((size + kBindingAlignment - 1) / kBindingAlignment, 1) * kBindingAlignment;
}

}  // namespace

std::vector<Region> allocate(const std::shared_ptr<Device>& device, const std::vector<uint64_t>& sizes,
                             Placement placement) {
  std::vector<Region> regions;
  for (auto first = sizes.begin(); first != sizes.end();) {
    uint64_t total = padded(*first);
    auto end = first + 1;
    for (; end != sizes.end() && total + *end <= kBlockBytes; ++end) total += padded(*end);
    const Region block = allocate_block(device, total, placement);
    for (uint64_t offset = 0; first != end; offset += padded(*first++)) regions.push_back(block.part(offset, *first));
  }
  return regions;
}

Region create_image(const std::shared_ptr<Device>& device, const std::vector<uint32_t>& shape) {
  const Instance& vk = device->vk;
  Region region{std::make_shared<Scope>(device)};
  VkImageCreateInfo info{VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO};
  info.imageType = VK_IMAGE_TYPE_3D;
  info.format = shape[0] == 4 ? VK_FORMAT_R32G32B32A32_UINT : VK_FORMAT_R32_UINT;
  info.extent = {shape[1], shape[2], shape[3]};
  info.mipLevels = info.arrayLayers = 1;
  info.samples = VK_SAMPLE_COUNT_1_BIT;
  info.usage = VK_IMAGE_USAGE_STORAGE_BIT | VK_IMAGE_USAGE_SAMPLED_BIT;
  region.image = region.owner->create(vk.CreateImage, vk.DestroyImage, info);
  VkMemoryRequirements needs{};
  vk.GetImageMemoryRequirements(device->handle, region.image, &needs);
  VkDeviceMemory memory = allocate_memory(*region.owner, needs, Placement::kDevice).first;
  device->check(vk.BindImageMemory(device->handle, region.image, memory, 0), "bind memory");
  VkImageViewCreateInfo view{VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO};
  view.image = region.image;
  view.viewType = VK_IMAGE_VIEW_TYPE_3D;
  view.format = info.format;
  view.subresourceRange = kWholeImage;
  region.view = region.owner->create(vk.CreateImageView, vk.DestroyImageView, view);
  return region;
}

}  // namespace vkd
