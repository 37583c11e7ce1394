#include "pipelines.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <random>

#include "parallel.h"
#include "sha256.h"
#include "spirv.h"

namespace vkd {
namespace {

namespace fs = std::filesystem;

Pipeline with_layouts(Scope& scope, const std::string& kinds, size_t pushed_numbers) {
  std::vector<VkDescriptorSetLayoutBinding> bindings;
  for (const char kind : kinds) {
    bindings.push_back({static_cast<uint32_t>(bindings.size()), descriptor_type(kind), 1, VK_SHADER_STAGE_COMPUTE_BIT});
  }
  VkDescriptorSetLayoutCreateInfo set{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO};
  set.bindingCount = static_cast<uint32_t>(bindings.size());
  set.pBindings = bindings.data();
  Pipeline pipeline;
  pipeline.set_layout = scope.create(scope.vk.CreateDescriptorSetLayout, scope.vk.DestroyDescriptorSetLayout, set);

  const auto bytes = static_cast<uint32_t>(pushed_numbers * sizeof(int32_t));
  const VkPushConstantRange pushed{VK_SHADER_STAGE_COMPUTE_BIT, 0, bytes};
  VkPipelineLayoutCreateInfo layout{VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO};
  layout.setLayoutCount = layout.pushConstantRangeCount = 1;
  layout.pSetLayouts = &pipeline.set_layout;
  layout.pPushConstantRanges = &pushed;
  pipeline.layout = scope.create(scope.vk.CreatePipelineLayout, scope.vk.DestroyPipelineLayout, layout);
  return pipeline;
}

VkPipeline build(Scope& scope, const Shader& shader, const Target& target, VkPipelineLayout layout,
                 VkPipelineCache cache) {
  const Adapter& adapter = scope.device->adapter;
  Spirv code(shader.spirv);
  if (target.has("special_floats")) code.preserve_special_floats();
  VkShaderModuleCreateInfo module{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO};
  module.codeSize = code.words.size() * sizeof(uint32_t);
  module.pCode = code.words.data();

  Scope temporary(scope.device);
  VkComputePipelineCreateInfo info{VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO};
  info.layout = layout;
  info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  info.stage.module = temporary.create(scope.vk.CreateShaderModule, scope.vk.DestroyShaderModule, module);
  info.stage.pName = "main";
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr, shader.subgroup_size};
  if (shader.subgroup_size) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  } else if (adapter.allows_subgroups(shader.preferred_subgroup_size, code.workgroup_threads())) {
    subgroups.requiredSubgroupSize = shader.preferred_subgroup_size;
  }
  if (subgroups.requiredSubgroupSize && adapter.can_require_subgroup_size()) info.stage.pNext = &subgroups;

  VkPipeline pipeline{};
  const VkResult result = scope.vk.CreateComputePipelines(scope.device->handle, cache, 1, &info, nullptr, &pipeline);
  scope.device->check(result, text({"build the pipeline of ", shader.name}).c_str());
  return scope.adopt(scope.vk.DestroyPipeline, pipeline);
}

std::string cache_name(const Adapter& adapter, const Plan& plan, const Target& target) {
  const std::string device = adapter.target.json(adapter.properties.deviceName) + target.json("");
  Sha256 hash;
  hash.add(adapter.properties.pipelineCacheUUID, VK_UUID_SIZE).add(device.data(), device.size());
  for (const auto& shader : plan.shaders) hash.add(shader->spirv.data(), shader->spirv.size());
  return hex(hash.finish()) + ".pipelines";
}

// Some drivers crash on a damaged cache, so it has a checksum.
Bytes read_cache(const fs::path& path) {
  try {
    return without_checksum(Data::of_file(path.u8string()).bytes()).value_or(Bytes());
  } catch (const Error&) {
    return {};
  }
}

void write_cache(const fs::path& path, const Device& device, VkPipelineCache cache) {
  size_t size = 0;
  if (device.vk.GetPipelineCacheData(device.handle, cache, &size, nullptr) != VK_SUCCESS) return;
  Bytes contents(size);
  if (device.vk.GetPipelineCacheData(device.handle, cache, &size, contents.data()) != VK_SUCCESS) return;
  contents.resize(size);
  contents = with_checksum(std::move(contents));

  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const fs::path partial = fs::path(path).replace_extension(text({std::random_device()()}));
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(contents.data()), static_cast<std::streamsize>(contents.size()));
  file.close();
  if (file) fs::rename(partial, path, ignored);
  fs::remove(partial, ignored);
}

}  // namespace

std::vector<Pipeline> build_pipelines(Scope& scope, const Plan& plan, const Target& target,
                                      const std::string& cache_folder) {
  std::map<std::string, Pipeline> by_bindings;
  std::vector<Pipeline> pipelines;
  for (const auto& shader : plan.shaders) {
    const std::string& kinds = shader->bindings;
    if (!by_bindings.count(kinds)) by_bindings[kinds] = with_layouts(scope, kinds, pushed_count(plan));
    pipelines.push_back(by_bindings[kinds]);
  }

  const fs::path path = fs::u8path(cache_folder) / cache_name(scope.device->adapter, plan, target);
  const Bytes stored = cache_folder.empty() ? Bytes() : read_cache(path);
  VkPipelineCacheCreateInfo info{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
  info.initialDataSize = stored.size();
  info.pInitialData = stored.data();
  Scope temporary(scope.device);
  VkPipelineCache cache = temporary.create(scope.vk.CreatePipelineCache, scope.vk.DestroyPipelineCache, info);
  in_parallel(pipelines.size(), stored.empty() ? SIZE_MAX : 1, [&](size_t n, size_t) {
    pipelines[n].handle = build(scope, *plan.shaders[n], target, pipelines[n].layout, cache);
  });
  if (stored.empty() && !cache_folder.empty()) write_cache(path, *scope.device, cache);
  return pipelines;
}

}  // namespace vkd
