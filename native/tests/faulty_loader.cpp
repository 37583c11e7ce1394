// Stands in front of the loader that REAL_LOADER names. It makes a function fail, or poses as another kind of device.
//   FAIL_FUNCTION=vkQueueSubmit FAIL_CALL=3 FAIL_RESULT=-4       The third call gives that VkResult
//   POSE_AS_DISCRETE=1                                           The host can reach none of the device's own memory
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <atomic>
#include <cstdlib>
#include <string>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

template <typename Function>
struct Failing;

template <typename... Arguments>
struct Failing<VkResult (*)(Arguments...)> {
  static inline PFN_vkVoidFunction real = nullptr;
  static VkResult call(Arguments... arguments) {
    static std::atomic<int> calls = 0;
    if (++calls == std::stoi(setting("FAIL_CALL"))) return static_cast<VkResult>(std::stoi(setting("FAIL_RESULT")));
    return reinterpret_cast<VkResult (*)(Arguments...)>(real)(arguments...);
  }
};

template <typename Function>
PFN_vkVoidFunction failing(PFN_vkVoidFunction real) {
  Failing<Function>::real = real;
  return reinterpret_cast<PFN_vkVoidFunction>(Failing<Function>::call);
}

PFN_vkVoidFunction real_properties, real_memory;

void discrete_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  reinterpret_cast<PFN_vkGetPhysicalDeviceProperties>(real_properties)(device, properties);
  properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  properties->limits.maxComputeWorkGroupCount[0] = 3;  // so that dispatches are sliced
}

void discrete_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties* memory) {
  reinterpret_cast<PFN_vkGetPhysicalDeviceMemoryProperties>(real_memory)(device, memory);
  for (VkMemoryType& type : memory->memoryTypes) type.propertyFlags &= ~VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
}

// A device's functions are looked up through its instance, so that they too can fail.
thread_local VkInstance latest_instance;
PFN_vkVoidFunction device_function(VkDevice /*device*/, const char* name) {
  return vkGetInstanceProcAddr(latest_instance, name);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                           const char* pName) {
  static void* loader = dlopen(setting("REAL_LOADER").c_str(), RTLD_NOW | RTLD_LOCAL);
  const std::string name = pName;
  const auto real =
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(loader, "vkGetInstanceProcAddr"))(instance, pName);
  if (name == "vkGetPhysicalDeviceProperties" && !setting("POSE_AS_DISCRETE").empty()) {
    real_properties = real;
    return reinterpret_cast<PFN_vkVoidFunction>(discrete_properties);
  }
  if (name == "vkGetPhysicalDeviceMemoryProperties" && !setting("POSE_AS_DISCRETE").empty()) {
    real_memory = real;
    return reinterpret_cast<PFN_vkVoidFunction>(discrete_memory);
  }
  if (name == "vkGetDeviceProcAddr") {
    latest_instance = instance;
    return reinterpret_cast<PFN_vkVoidFunction>(device_function);
  }
  if (name != setting("FAIL_FUNCTION")) return real;
#define FAIL_IF(function) \
  if (name == #function) return failing<PFN_##function>(real)
  FAIL_IF(vkCreateDevice);
  FAIL_IF(vkAllocateMemory);
  FAIL_IF(vkCreateBuffer);
  FAIL_IF(vkCreateComputePipelines);
  FAIL_IF(vkAllocateDescriptorSets);
  FAIL_IF(vkEndCommandBuffer);
  FAIL_IF(vkQueueSubmit);
  FAIL_IF(vkWaitForFences);
  return nullptr;
}
