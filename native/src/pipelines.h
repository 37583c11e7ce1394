// Compute pipelines, built in parallel through the driver's cache.
#pragma once

#include "device.h"
#include "plan.h"

namespace vkd {

struct Pipeline {
  VkPipeline handle{};
  VkPipelineLayout layout{};
  VkDescriptorSetLayout set_layout{};
};

// By a letter of Shader::bindings.
inline VkDescriptorType descriptor_type(char kind) {
  if (kind == 'b') return VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
  return kind == 's' ? VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE : VK_DESCRIPTOR_TYPE_STORAGE_IMAGE;
}

// One for each of the plan's shaders. A cache that cannot be read or written only costs time.
std::vector<Pipeline> build_pipelines(Scope& scope, const Plan& plan, const Target& target,
                                      const std::string& cache_folder);

}  // namespace vkd
