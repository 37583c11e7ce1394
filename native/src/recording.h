// Command buffers that are recorded once and submitted many times.
#pragma once

#include "pipelines.h"
#include "regions.h"

namespace vkd {

// A sequence of submissions. Each begins by waiting for all earlier work of the queue.
class Recording {
 public:
  explicit Recording(const std::shared_ptr<Device>& device);

  void barrier();           // orders dispatches
  void transfer_barrier();  // orders dispatches and copies
  void prepare(const Region& image);
  void copy(const Region& source, const Region& target);
  void clear(const Region& target);
  // `work` is its count of operations. It starts a new submission if this one would be too long for a watchdog.
  void dispatch(const Pipeline& pipeline, VkDescriptorSet set, const std::vector<int32_t>& pushed, uint32_t groups,
                double work);

  // Ends it if it is still open, submits it, and waits.
  void run();

 private:
  void begin();
  void end();
  void order(VkPipelineStageFlags before, VkAccessFlags writes, VkPipelineStageFlags after, VkAccessFlags accesses);
  VkResult submit();
  VkResult wait();

  Scope scope_;
  Device& device_;
  const Instance& vk_;
  VkCommandPool pool_{};
  VkFence fence_{};
  std::vector<VkCommandBuffer> submissions_;
  VkCommandBuffer commands_ = nullptr;  // the one that is open
  double work_ = 0;
};

}  // namespace vkd
