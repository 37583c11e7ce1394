#include "instance.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace vkd {
namespace {

#ifdef _WIN32
PFN_vkGetInstanceProcAddr open_loader() {
  const HMODULE library = LoadLibraryExW(L"vulkan-1.dll", nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  void* entry = library ? reinterpret_cast<void*>(GetProcAddress(library, "vkGetInstanceProcAddr")) : nullptr;
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
}
#else
#ifdef __APPLE__
constexpr const char* kLoaders[] = {"libvulkan.1.dylib", "libMoltenVK.dylib", "MoltenVK.framework/MoltenVK",
                                    "/opt/homebrew/lib/libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib"};
#else
constexpr const char* kLoaders[] = {"libvulkan.so.1", "libvulkan.so"};
#endif

PFN_vkGetInstanceProcAddr open_loader() {
  for (const char* name : kLoaders) {
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library) return reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(library, "vkGetInstanceProcAddr"));
  }
  return nullptr;
}
#endif

}  // namespace

PFN_vkVoidFunction Instance::function(const char* name) const {
  static const PFN_vkGetInstanceProcAddr find = open_loader();
  if (!find) fail(VKD_NO_DEVICE, {"the Vulkan loader is not installed. ", kInstallDriver});
  const PFN_vkVoidFunction found = find(handle, name);
  if (!found) fail(VKD_NO_DEVICE, {"Vulkan lacks ", name, ". Update the system to one with Vulkan 1.1"});
  return found;
}

#define VKD_FIND(name) reinterpret_cast<PFN_vk##name>(function("vk" #name))

Instance::Instance() {
  const std::set<std::string> offered = extension_names([&](uint32_t* count, VkExtensionProperties* items) {
    check(VKD_FIND(EnumerateInstanceExtensionProperties)(nullptr, count, items), "start");
  });
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
  application.apiVersion = VK_API_VERSION_1_1;
  VkInstanceCreateInfo info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
  info.pApplicationInfo = &application;
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;  // without it, MoltenVK is not listed
  if (offered.count(portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  check(VKD_FIND(CreateInstance)(&info, nullptr, &handle), "start");
  try {
#define VKD_LOAD(name) name = VKD_FIND(name);
    VKD_VULKAN_FUNCTIONS(VKD_LOAD)
  } catch (...) {
    if (DestroyInstance) DestroyInstance(handle, nullptr);
    throw;
  }
}

void check(VkResult result, const char* action) {
  if (result >= VK_SUCCESS) return;
  const std::string problem = text({"Vulkan cannot ", action, ": "});
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
      fail(VKD_OUT_OF_MEMORY, {problem, "memory has run out. ", kSaveMemory});
    case VK_ERROR_DEVICE_LOST:
      fail(VKD_DEVICE_LOST, {problem, "the device was lost. Close the program, and open it again"});
    case VK_ERROR_INCOMPATIBLE_DRIVER:
      fail(VKD_NO_DEVICE, {problem, "there is no driver. ", kInstallDriver});
    default:
      fail(VKD_FAILED, {problem, "VkResult ", static_cast<int>(result), ". Update the driver, or exclude features"});
  }
}

}  // namespace vkd
