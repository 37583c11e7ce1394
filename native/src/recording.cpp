#include "recording.h"

#include <chrono>

namespace vkd {
namespace {

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kAllStages = kCompute | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kShaderAccess = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
constexpr VkAccessFlags kAllWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
// Sleeping on a fence adds tens of microseconds, which only a short run notices.
constexpr std::chrono::milliseconds kPollTime(20);

}  // namespace

Recording::Recording(const std::shared_ptr<Device>& device) : scope_(device), device_(*device), vk_(device->vk) {
  VkCommandPoolCreateInfo pool{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  pool.queueFamilyIndex = device_.queue_family;
  pool_ = scope_.create(vk_.CreateCommandPool, vk_.DestroyCommandPool, pool);
  fence_ = scope_.create(vk_.CreateFence, vk_.DestroyFence, VkFenceCreateInfo{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO});
  begin();
}

void Recording::begin() {
  VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO};
  info.commandPool = pool_;
  info.commandBufferCount = 1;
  device_.check(vk_.AllocateCommandBuffers(device_.handle, &info, &commands_), "allocate commands");
  const VkCommandBufferBeginInfo usage{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  device_.check(vk_.BeginCommandBuffer(commands_, &usage), "record");
  work_ = 0;
  transfer_barrier();
}

void Recording::end() {
  device_.check(vk_.EndCommandBuffer(commands_), "record");
  submissions_.push_back(commands_);
  commands_ = nullptr;
}

void Recording::order(VkPipelineStageFlags before, VkAccessFlags writes, VkPipelineStageFlags after,
                      VkAccessFlags accesses) {
  const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, writes, accesses};
  vk_.CmdPipelineBarrier(commands_, before, after, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

void Recording::barrier() { order(kCompute, VK_ACCESS_SHADER_WRITE_BIT, kCompute, kShaderAccess); }

void Recording::transfer_barrier() {
  order(kAllStages, kAllWrites, kAllStages, kAllWrites | kShaderAccess | VK_ACCESS_TRANSFER_READ_BIT);
}

void Recording::prepare(const Region& image) {
  VkImageMemoryBarrier change{VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER};
  change.dstAccessMask = kShaderAccess;
  change.newLayout = VK_IMAGE_LAYOUT_GENERAL;
  change.image = image.image;
  change.subresourceRange = kWholeImage;
  vk_.CmdPipelineBarrier(commands_, kCompute, kCompute, 0, 0, nullptr, 0, nullptr, 1, &change);
}

void Recording::copy(const Region& source, const Region& target) {
  const VkBufferCopy span{source.offset, target.offset, source.size};
  if (span.size) vk_.CmdCopyBuffer(commands_, source.buffer, target.buffer, 1, &span);
}

// In whole words, for which every allocated region has room.
void Recording::clear(const Region& target) {
  if (target.size) vk_.CmdFillBuffer(commands_, target.buffer, target.offset, (target.size + 3) / 4 * 4, 0);
}

void Recording::dispatch(const Pipeline& pipeline, VkDescriptorSet set, const std::vector<int32_t>& pushed,
                         uint32_t groups, double work) {
  if (work_ > 0 && work_ + work > device_.adapter.target.family.work_per_submission) {
    end();
    begin();
  }
  work_ += work;
  vk_.CmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle);
  vk_.CmdBindDescriptorSets(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.layout, 0, 1, &set, 0, nullptr);
  const auto bytes = static_cast<uint32_t>(pushed.size() * sizeof(int32_t));
  vk_.CmdPushConstants(commands_, pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, bytes, pushed.data());
  vk_.CmdDispatch(commands_, groups, 1, 1);
}

void Recording::run() {
  if (commands_) {
    order(kAllStages, kAllWrites, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
    end();
  }
  VkResult result = device_.is_lost ? VK_ERROR_DEVICE_LOST : submit();
  if (result == VK_SUCCESS) result = wait();
  if (result != VK_SUCCESS) {  // the caller may now free what earlier submissions use
    const std::lock_guard lock(device_.queue_mutex);
    vk_.QueueWaitIdle(device_.queue);
  }
  device_.check(result, "run");
}

VkResult Recording::submit() {
  const std::lock_guard lock(device_.queue_mutex);
  VkResult result = vk_.ResetFences(device_.handle, 1, &fence_);
  for (size_t n = 0; n < submissions_.size() && result == VK_SUCCESS; ++n) {
    VkSubmitInfo info{VK_STRUCTURE_TYPE_SUBMIT_INFO};
    info.commandBufferCount = 1;
    info.pCommandBuffers = &submissions_[n];
    result = vk_.QueueSubmit(device_.queue, 1, &info, n + 1 == submissions_.size() ? fence_ : VkFence{});
  }
  return result;
}

VkResult Recording::wait() {
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  VkResult result = VK_NOT_READY;
  while (!device_.adapter.is_software() && result == VK_NOT_READY && std::chrono::steady_clock::now() < deadline) {
    result = vk_.GetFenceStatus(device_.handle, fence_);
  }
  while (result > VK_SUCCESS) result = vk_.WaitForFences(device_.handle, 1, &fence_, VK_TRUE, UINT64_MAX);
  return result;
}

}  // namespace vkd
