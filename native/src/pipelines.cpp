#include "pipelines.h"

#include <random>

#include "parallel.h"
#include "sha256.h"
#include "spirv.h"

namespace vkd {
namespace {

namespace fs = std::filesystem;
constexpr auto kStage = vk::ShaderStageFlagBits::eCompute;

Pipeline build(const Device& device, const Shader& shader, const Target& target, const vk::PushConstantRange& pushed,
               const vk::raii::PipelineCache& cache) {
  std::vector<vk::DescriptorSetLayoutBinding> bindings;
  for (const char kind : shader.bindings) bindings.emplace_back(bindings.size(), descriptor_type(kind), 1, kStage);
  Pipeline pipeline{device.handle.createDescriptorSetLayout({{}, bindings})};
  pipeline.layout = device.handle.createPipelineLayout({{}, *pipeline.set_layout, pushed});

  Spirv code(shader.spirv);
  if (target.has("special_floats")) code.preserve_special_floats();
  const vk::raii::ShaderModule module = device.handle.createShaderModule({{}, code.words});
  vk::PipelineShaderStageCreateInfo stage({}, kStage, *module, "main");
  vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups(shader.subgroup_size);
  if (shader.subgroup_size) {
    stage.flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups;
  } else if (device.allows_subgroups(shader.preferred_subgroup_size, code.workgroup_threads())) {
    subgroups.requiredSubgroupSize = shader.preferred_subgroup_size;
  }
  if (subgroups.requiredSubgroupSize && device.can_require_subgroup_size()) stage.pNext = &subgroups;
  try {
    pipeline.handle = device.handle.createComputePipeline(cache, {{}, stage, *pipeline.layout});
  } catch (const vk::SystemError& error) {
    throw vk::SystemError(error.code(), "Vulkan cannot build the pipeline of " + shader.name);
  }
  return pipeline;
}

std::string cache_name(const Device& device, const Plan& plan, const Target& target) {
  const std::string described = device.target.json(device.name()) + target.json("");
  Sha256 hash;
  hash.add(device.properties.pipelineCacheUUID.data(), VK_UUID_SIZE).add(described.data(), described.size());
  for (const auto& shader : plan.shaders) hash.add(shader->spirv.data(), shader->spirv.size());
  return hex(hash.finish()) + ".pipelines";
}

// Some drivers crash on a damaged cache, so it has a checksum.
Bytes read_cache(const fs::path& path) {
  try {
    return without_checksum(Data::of_file(path).bytes(), "a cache");
  } catch (const Error&) {
    return {};
  }
}

void write_cache(const fs::path& path, const vk::raii::PipelineCache& cache) {
  const fs::path partial = fs::path(path).replace_extension(text({std::random_device()()}));
  try {
    const Bytes contents = with_checksum(cache.getData());
    fs::create_directories(path.parent_path());
    std::ofstream file(partial, std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.write(reinterpret_cast<const char*>(contents.data()), static_cast<std::streamsize>(contents.size()));
    file.close();
    fs::rename(partial, path);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove(partial, ignored);
  }
}

}  // namespace

std::vector<Pipeline> build_pipelines(const Device& device, const Plan& plan, const Target& target,
                                      const std::string& cache_folder) {
  const fs::path path = fs::u8path(cache_folder) / cache_name(device, plan, target);
  const Bytes stored = cache_folder.empty() ? Bytes() : read_cache(path);
  const vk::raii::PipelineCache cache = device.handle.createPipelineCache({{}, stored.size(), stored.data()});
  const vk::PushConstantRange pushed(kStage, 0, pushed_count(plan) * sizeof(int32_t));
  std::vector<Pipeline> pipelines(plan.shaders.size());
  in_parallel(pipelines.size(), stored.empty() ? SIZE_MAX : 1,
              [&](size_t n, size_t) { pipelines[n] = build(device, *plan.shaders[n], target, pushed, cache); });
  if (stored.empty() && !cache_folder.empty()) write_cache(path, cache);
  return pipelines;
}

}  // namespace vkd
