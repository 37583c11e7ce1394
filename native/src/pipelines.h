// Compute pipelines, built in parallel through the driver's cache.
#pragma once

#include "device.h"
#include "plan.h"

namespace vkd {

struct Pipeline {
  vk::raii::DescriptorSetLayout set_layout = nullptr;
  vk::raii::PipelineLayout layout = nullptr;
  vk::raii::Pipeline handle = nullptr;
};

// By a letter of Shader::bindings.
inline vk::DescriptorType descriptor_type(char kind) {
  if (kind == 'b') return vk::DescriptorType::eStorageBuffer;
  return kind == 's' ? vk::DescriptorType::eSampledImage : vk::DescriptorType::eStorageImage;
}

// One for each of the plan's shaders. A cache that cannot be read or written only costs time.
std::vector<Pipeline> build_pipelines(const Device& device, const Plan& plan, const Target& target,
                                      const std::string& cache_folder);

}  // namespace vkd
