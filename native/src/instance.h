// The Vulkan loader, which is opened at run time, so that an app starts on a device that has none.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <set>

#include "error.h"

// clang-format off
#define VKD_VULKAN_FUNCTIONS(F) \
  F(DestroyInstance) F(EnumeratePhysicalDevices) F(EnumerateDeviceExtensionProperties) \
  F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceFeatures2) \
  F(GetPhysicalDeviceMemoryProperties) F(GetPhysicalDeviceQueueFamilyProperties) \
  F(CreateDevice) F(DestroyDevice) F(GetDeviceQueue) F(QueueSubmit) F(QueueWaitIdle) \
  F(CreateFence) F(DestroyFence) F(ResetFences) F(GetFenceStatus) F(WaitForFences) \
  F(AllocateMemory) F(FreeMemory) F(MapMemory) \
  F(CreateBuffer) F(DestroyBuffer) F(GetBufferMemoryRequirements) F(BindBufferMemory) \
  F(CreateImage) F(DestroyImage) F(GetImageMemoryRequirements) F(BindImageMemory) \
  F(CreateImageView) F(DestroyImageView) \
  F(CreateShaderModule) F(DestroyShaderModule) F(CreateComputePipelines) F(DestroyPipeline) \
  F(CreatePipelineLayout) F(DestroyPipelineLayout) \
  F(CreatePipelineCache) F(DestroyPipelineCache) F(GetPipelineCacheData) \
  F(CreateDescriptorSetLayout) F(DestroyDescriptorSetLayout) F(CreateDescriptorPool) F(DestroyDescriptorPool) \
  F(AllocateDescriptorSets) F(UpdateDescriptorSets) \
  F(CreateCommandPool) F(DestroyCommandPool) F(AllocateCommandBuffers) F(BeginCommandBuffer) F(EndCommandBuffer) \
  F(CmdPipelineBarrier) F(CmdBindPipeline) F(CmdBindDescriptorSets) F(CmdPushConstants) F(CmdDispatch) \
  F(CmdCopyBuffer) F(CmdFillBuffer)
// clang-format on

namespace vkd {

constexpr char kInstallDriver[] =
    "Install the GPU's Vulkan driver (Debian: `apt install libvulkan1 mesa-vulkan-drivers`)";
constexpr char kSaveMemory[] =
    "Close other programs, or export with precision=\"fp16\", quantized weights or smaller shapes";

class Instance {
 public:
  Instance();
  ~Instance() { DestroyInstance(handle, nullptr); }
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;

  PFN_vkVoidFunction function(const char* name) const;

  VkInstance handle = nullptr;
#define VKD_DECLARE(name) PFN_vk##name name = nullptr;
  VKD_VULKAN_FUNCTIONS(VKD_DECLARE)
#undef VKD_DECLARE
};

void check(VkResult result, const char* action);

// For the functions that are called once for a count, and again for the items.
template <typename Item, typename Query>
std::vector<Item> enumerate(const Query& query, const Item& blank = {}) {
  uint32_t count = 0;
  query(&count, nullptr);
  std::vector<Item> items(count, blank);
  if (count) query(&count, items.data());
  items.resize(count);
  return items;
}

template <typename Query>
std::set<std::string> extension_names(const Query& query) {
  std::set<std::string> names;
  for (const auto& item : enumerate<VkExtensionProperties>(query)) names.insert(item.extensionName);
  return names;
}

}  // namespace vkd
