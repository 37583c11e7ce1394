#include "launches.h"

#include <cmath>
#include <map>

namespace vkd {

BoundDispatches::BoundDispatches(const std::shared_ptr<Device>& device, const Plan& plan,
                                 const Tables<Dispatch>& dispatches, const std::vector<Pipeline>& pipelines,
                                 const std::vector<Region>& regions)
    : scope_(device), plan_(plan), dispatches_(dispatches), pipelines_(pipelines), largest_(upper_bounds(plan)) {
  if (dispatches.empty()) return;
  std::map<char, uint32_t> counts = {{'b', 1}};
  for (const auto& dispatch : dispatches) {
    for (const char kind : plan.shaders[dispatch->shader]->bindings) ++counts[kind];
  }
  std::vector<VkDescriptorPoolSize> room;
  room.reserve(counts.size());
  for (const auto& [kind, count] : counts) room.push_back({descriptor_type(kind), count});
  VkDescriptorPoolCreateInfo info{VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO};
  info.maxSets = static_cast<uint32_t>(dispatches.size());
  info.poolSizeCount = static_cast<uint32_t>(room.size());
  info.pPoolSizes = room.data();
  VkDescriptorPool pool = scope_.create(scope_.vk.CreateDescriptorPool, scope_.vk.DestroyDescriptorPool, info);
  for (const auto& dispatch : dispatches) sets_.push_back(bind(pool, *dispatch, regions));
}

VkDescriptorSet BoundDispatches::bind(VkDescriptorPool pool, const Dispatch& dispatch,
                                      const std::vector<Region>& regions) {
  Device& device = *scope_.device;
  VkDescriptorSetAllocateInfo info{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO};
  info.descriptorPool = pool;
  info.descriptorSetCount = 1;
  info.pSetLayouts = &pipelines_[dispatch.shader].set_layout;
  VkWriteDescriptorSet write{VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET};
  device.check(device.vk.AllocateDescriptorSets(device.handle, &info, &write.dstSet), "allocate a descriptor set");
  for (const Range& range : ranges_of(dispatch)) {
    const Region& region = regions[range.buffer];
    check_file(region.owner != nullptr, "a plan's setup uses what only its runs have");
    const VkDescriptorBufferInfo buffer{region.buffer, region.offset + range.offset, range.size};
    const VkDescriptorImageInfo image{{}, region.view, VK_IMAGE_LAYOUT_GENERAL};
    write.descriptorCount = 1;
    write.descriptorType = descriptor_type(plan_.shaders[dispatch.shader]->bindings[write.dstBinding]);
    write.pBufferInfo = &buffer;
    write.pImageInfo = &image;
    device.vk.UpdateDescriptorSets(device.handle, 1, &write, 0, nullptr);
    ++write.dstBinding;
  }
  return write.dstSet;
}

void BoundDispatches::record(Recording& recording, size_t number, const Symbols& symbols,
                             const std::vector<int32_t>& steps) const {
  const Dispatch& dispatch = *dispatches_[number];
  if (dispatch.barrier) recording.barrier();
  uint32_t shader = dispatch.shader;
  const Sizes* grid = &dispatch.groups;
  for (const auto& other : dispatch.alternatives) {
    if (!are_not_negative(other->guard, symbols)) continue;
    shader = other->shader;
    grid = &other->groups;
    break;
  }
  const int64_t groups = evaluate(*grid, symbols)[0];
  if (groups < 1) return;
  check_file(groups <= INT32_MAX, "a dispatch is impossibly large");

  const Target& target = scope_.device->adapter.target;
  const double most_groups = static_cast<double>(std::max(evaluate(*grid, largest_)[0], groups));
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

}  // namespace vkd
