// Records a plan's dispatches at one size, in slices that respect the device's grid limit and its watchdog.
#pragma once

#include "recording.h"
#include "sizes.h"

namespace vkd {

// Dispatches with their pipelines and descriptor sets, which are the same at every size.
class BoundDispatches {
 public:
  // `regions` has one for each of the plan's buffers.
  BoundDispatches(const Device& device, const Plan& plan, const Tables<Dispatch>& dispatches,
                  const std::vector<Pipeline>& pipelines, const std::vector<Region>& regions)
      : device_(device), plan_(plan), dispatches_(dispatches), pipelines_(pipelines) {
    if (dispatches.empty()) return;
    std::map<char, uint32_t> counts = {{'b', 1}};
    for (const auto& dispatch : dispatches) {
      for (const char kind : plan.shaders[dispatch->shader]->bindings) ++counts[kind];
    }
    std::vector<vk::DescriptorPoolSize> room;
    room.reserve(counts.size());
    for (const auto& [kind, count] : counts) room.emplace_back(descriptor_type(kind), count);
    pool_ = device.handle.createDescriptorPool({{}, static_cast<uint32_t>(dispatches.size()), room});
    for (const auto& dispatch : dispatches) sets_.push_back(bind(*dispatch, regions));
  }

  // `steps` are those of the loops that the dispatch is in.
  void record(Recording& recording, size_t number, const Symbols& symbols, const std::vector<int32_t>& steps) const {
    const Dispatch& dispatch = *dispatches_[number];
    if (dispatch.barrier) recording.order_dispatches();
    const auto [shader, grid] = variant_at(dispatch, symbols);
    const int64_t groups = evaluate(grid, symbols)[0];
    if (groups < 1) return;
    check_file(groups <= INT32_MAX, "a dispatch is impossibly large");

    const Target& target = device_.target;
    const double most_groups = static_cast<double>(std::max(evaluate(grid, largest_)[0], groups));
    const double work_of_group = std::max(static_cast<double>(dispatch.work) / most_groups, 1.0);
    const double affordable =
        std::clamp(target.family.work_per_submission / work_of_group, 1.0, static_cast<double>(target.limits[kGroups]));
    const auto divide_up = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
    const int64_t step = divide_up(groups, divide_up(groups, static_cast<int64_t>(affordable)));  // in even slices

    std::vector<int32_t> pushed = {0};
    for (const uint32_t symbol : plan_.pushed) pushed.push_back(static_cast<int32_t>(symbols[symbol]));
    pushed.insert(pushed.end(), steps.begin(), steps.end());
    for (int64_t first = 0; first < groups; first += step) {
      const auto slice = static_cast<uint32_t>(std::min(step, groups - first));
      pushed[0] = static_cast<int32_t>(first);
      recording.dispatch(pipelines_[shader], sets_[number], pushed, slice, slice * work_of_group);
    }
  }

 private:
  // The shader, and its count of workgroups.
  static std::pair<uint32_t, const Sizes&> variant_at(const Dispatch& dispatch, const Symbols& symbols) {
    for (const auto& other : dispatch.alternatives) {
      if (are_not_negative(other->guard, symbols)) return {other->shader, other->groups};
    }
    return {dispatch.shader, dispatch.groups};
  }

  vk::DescriptorSet bind(const Dispatch& dispatch, const std::vector<Region>& regions) const {
    const vk::DescriptorSetAllocateInfo one(*pool_, *pipelines_[dispatch.shader].set_layout);
    const vk::DescriptorSet set = device_.handle.allocateDescriptorSets(one)[0].release();
    const std::vector<Range> ranges = ranges_of(dispatch);
    for (uint32_t n = 0; n < ranges.size(); ++n) {
      const Region& region = regions[ranges[n].buffer];
      check_file(region.block != nullptr, "a plan's setup uses what only its runs have");
      const vk::DescriptorBufferInfo buffer(*region.block->buffer, region.offset + ranges[n].offset, ranges[n].size);
      const vk::DescriptorImageInfo image({}, *region.block->view, vk::ImageLayout::eGeneral);
      const vk::DescriptorType type = descriptor_type(plan_.shaders[dispatch.shader]->bindings[n]);
      device_.handle.updateDescriptorSets(vk::WriteDescriptorSet(set, n, 0, 1, type, &image, &buffer), {});
    }
    return set;
  }

  const Device& device_;
  const Plan& plan_;
  const Tables<Dispatch>& dispatches_;
  const std::vector<Pipeline>& pipelines_;
  const Symbols largest_ = upper_bounds(plan_);
  vk::raii::DescriptorPool pool_ = nullptr;
  std::vector<vk::DescriptorSet> sets_;  // which the pool owns
};

}  // namespace vkd
