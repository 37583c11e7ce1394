// Records a plan's dispatches at one size, in slices that respect the device's grid limit and its watchdog.
#pragma once

#include "recording.h"
#include "sizes.h"

namespace vkd {

// Dispatches with their pipelines and descriptor sets, which are the same at every size.
class BoundDispatches {
 public:
  // `regions` has one for each of the plan's buffers.
  BoundDispatches(const std::shared_ptr<Device>& device, const Plan& plan, const Tables<Dispatch>& dispatches,
                  const std::vector<Pipeline>& pipelines, const std::vector<Region>& regions);

  // `steps` are those of the loops that the dispatch is in.
  void record(Recording& recording, size_t number, const Symbols& symbols, const std::vector<int32_t>& steps) const;

 private:
  VkDescriptorSet bind(VkDescriptorPool pool, const Dispatch& dispatch, const std::vector<Region>& regions);

  Scope scope_;
  const Plan& plan_;
  const Tables<Dispatch>& dispatches_;
  const std::vector<Pipeline>& pipelines_;
  const Symbols largest_;
  std::vector<VkDescriptorSet> sets_;
};

}  // namespace vkd
