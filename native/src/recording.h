// Command buffers that are recorded once and submitted many times.
#pragma once

#include <chrono>
#include <utility>

#include "pipelines.h"
#include "regions.h"

namespace vkd {

// A sequence of submissions. Each begins by waiting for all earlier work of the queue.
class Recording {
 public:
  explicit Recording(Device& device) : device_(device) { begin(); }

  void order_dispatches() { order(kCompute, Access::eShaderWrite, kCompute, kShaderAccess); }
  void order_all() { order(kAllStages, kAllWrites, kAllStages, kAllWrites | kShaderAccess | Access::eTransferRead); }

  void prepare(const Block& image) {
    vk::ImageMemoryBarrier change({}, kShaderAccess, vk::ImageLayout::eUndefined, vk::ImageLayout::eGeneral);
    change.setImage(*image.image).setSubresourceRange(kWholeImage);
    commands().pipelineBarrier(kCompute, kCompute, {}, {}, {}, change);
  }

  void copy(const Region& source, const Region& target) {
    const vk::BufferCopy span(source.offset, target.offset, source.size);
    if (span.size) commands().copyBuffer(*source.block->buffer, *target.block->buffer, span);
  }

  // In whole words, for which every allocated region has room.
  void clear(const Region& target) {
    if (target.size) commands().fillBuffer(*target.block->buffer, target.offset, (target.size + 3) / 4 * 4, 0);
  }

  // `work` is its count of operations. It starts a new submission if this one would be too long for a watchdog.
  void dispatch(const Pipeline& pipeline, vk::DescriptorSet set, const std::vector<int32_t>& pushed, uint32_t groups,
                double work) {
    if (work_ > 0 && work_ + work > device_.target.family.work_per_submission) {
      commands().end();
      begin();
    }
    work_ += work;
    commands().bindPipeline(vk::PipelineBindPoint::eCompute, *pipeline.handle);
    commands().bindDescriptorSets(vk::PipelineBindPoint::eCompute, *pipeline.layout, 0, set, {});
    commands().pushConstants<int32_t>(*pipeline.layout, vk::ShaderStageFlagBits::eCompute, 0, pushed);
    commands().dispatch(groups, 1, 1);
  }

  // Ends it if it is still open, submits it, and waits.
  void run() {
    device_.check_not_lost();
    if (std::exchange(is_open_, false)) {
      order(kAllStages, kAllWrites, vk::PipelineStageFlagBits::eHost, Access::eHostRead);
      commands().end();
      is_whole_ = true;
    }
    if (!is_whole_) fail(VKD_FAILED, {"the driver could not record this run. Close the program, and open it again"});
    try {
      submit();
      wait();
    } catch (const std::exception& error) {
      if (dynamic_cast<const vk::DeviceLostError*>(&error)) device_.is_lost = true;
      const std::lock_guard lock(device_.queue_mutex);
      // The caller may now free what earlier submissions use. The C function cannot throw in place of `error`.
      device_.queue.getDispatcher()->vkQueueWaitIdle(static_cast<VkQueue>(*device_.queue));
      throw;
    }
  }

 private:
  using Access = vk::AccessFlagBits;
  static constexpr vk::PipelineStageFlags kCompute = vk::PipelineStageFlagBits::eComputeShader;
  static constexpr vk::PipelineStageFlags kAllStages = kCompute | vk::PipelineStageFlagBits::eTransfer;
  static constexpr vk::AccessFlags kShaderAccess = Access::eShaderRead | Access::eShaderWrite;
  static constexpr vk::AccessFlags kAllWrites = Access::eShaderWrite | Access::eTransferWrite;
  // Sleeping on a fence adds tens of microseconds, which only a short run notices.
  static constexpr std::chrono::milliseconds kPollTime{20};

  const vk::raii::CommandBuffer& commands() const { return submissions_.back(); }

  void begin() {
    const vk::CommandBufferAllocateInfo one(*pool_, vk::CommandBufferLevel::ePrimary, 1);
    submissions_.push_back(std::move(device_.handle.allocateCommandBuffers(one)[0]));
    commands().begin({});
    work_ = 0;
    order_all();
  }

  void order(vk::PipelineStageFlags before, vk::AccessFlags writes, vk::PipelineStageFlags after,
             vk::AccessFlags uses) {
    commands().pipelineBarrier(before, after, {}, vk::MemoryBarrier(writes, uses), {}, {});
  }

  void submit() {
    const std::lock_guard lock(device_.queue_mutex);
    device_.handle.resetFences(*fence_);
    for (const vk::raii::CommandBuffer& one : submissions_) {
      device_.queue.submit(vk::SubmitInfo().setCommandBuffers(*one), &one == &commands() ? *fence_ : vk::Fence());
    }
  }

  void wait() {
    const auto deadline = std::chrono::steady_clock::now() + kPollTime;
    while (!device_.is_software() && std::chrono::steady_clock::now() < deadline) {
      if (fence_.getStatus() == vk::Result::eSuccess) return;
    }
    while (device_.handle.waitForFences(*fence_, VK_TRUE, UINT64_MAX) == vk::Result::eTimeout) continue;
  }

  Device& device_;
  vk::raii::CommandPool pool_{device_.handle, vk::CommandPoolCreateInfo({}, device_.queue_family)};
  vk::raii::Fence fence_{device_.handle, vk::FenceCreateInfo()};
  std::vector<vk::raii::CommandBuffer> submissions_;
  bool is_open_ = true;
  bool is_whole_ = false;
  double work_ = 0;  // in the last submission
};

}  // namespace vkd
