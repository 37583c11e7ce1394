#include "instance.h"

#include <cctype>
#include <map>

#ifdef _WIN32
#include <windows.h>
#undef MemoryBarrier  // Vulkan has a struct of that name
#else
#include <dlfcn.h>
#endif

namespace vkd {
namespace {

// Gives its vkGetInstanceProcAddr, or null.
void* open_loader() {
#ifdef _WIN32
  const HMODULE library = LoadLibraryExW(L"vulkan-1.dll", nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  if (library) return reinterpret_cast<void*>(GetProcAddress(library, "vkGetInstanceProcAddr"));
#else
#ifdef __APPLE__
  constexpr const char* kLoaders[] = {"libvulkan.1.dylib", "libMoltenVK.dylib", "MoltenVK.framework/MoltenVK",
                                      "/opt/homebrew/lib/libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib"};
#else
  constexpr const char* kLoaders[] = {"libvulkan.so.1", "libvulkan.so"};
#endif
  for (const char* name : kLoaders) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return dlsym(library, "vkGetInstanceProcAddr");
  }
#endif
  return nullptr;
}

std::string lower_case(std::string words) {
  for (char& letter : words) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return words;
}

std::vector<vk::raii::PhysicalDevice> list_devices(const vk::raii::Instance& instance) {
  try {
    return instance.enumeratePhysicalDevices();
  } catch (const vk::InitializationFailedError&) {  // which means that there are none
    return {};
  }
}

}  // namespace

vk::raii::Instance open_instance() {
  static const auto loader = reinterpret_cast<PFN_vkGetInstanceProcAddr>(open_loader());
  if (!loader) fail(VKD_NO_DEVICE, {"the Vulkan loader is not installed. ", kInstallDriver});
  const vk::raii::Context context(loader);
  if (!context.getDispatcher()->vkEnumerateInstanceVersion) {
    fail(VKD_NO_DEVICE, {"the loader has only Vulkan 1.0. Update the system to one with Vulkan 1.1"});
  }
  const auto application = vk::ApplicationInfo().setApiVersion(VK_API_VERSION_1_1);
  vk::InstanceCreateInfo info({}, &application);
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;  // without it, MoltenVK is not listed
  for (const vk::ExtensionProperties& offered : context.enumerateInstanceExtensionProperties()) {
    if (std::string_view(offered.extensionName.data()) != portability) continue;
    info.setFlags(vk::InstanceCreateFlagBits::eEnumeratePortabilityKHR).setPEnabledExtensionNames(portability);
  }
  return context.createInstance(info);
}

vk::raii::PhysicalDevice pick_device(const vk::raii::Instance& instance, const std::string& wanted) {
  using Kind = vk::PhysicalDeviceType;
  constexpr Kind kBestFirst[] = {Kind::eDiscreteGpu, Kind::eIntegratedGpu, Kind::eVirtualGpu, Kind::eOther, Kind::eCpu};
  std::multimap<const Kind*, vk::raii::PhysicalDevice> matches;
  std::vector<std::string> listing;
  for (vk::raii::PhysicalDevice& device : list_devices(instance)) {
    const vk::PhysicalDeviceProperties properties = device.getProperties();
    if (properties.apiVersion < VK_API_VERSION_1_1) continue;
    if (wanted == text({listing.size()})) return std::move(device);
    listing.push_back(text({listing.size(), ": ", properties.deviceName.data()}));
    if (lower_case(properties.deviceName.data()).find(lower_case(wanted)) == std::string::npos) continue;
    matches.emplace(std::find(std::begin(kBestFirst), std::end(kBestFirst), properties.deviceType), std::move(device));
  }
  if (!matches.empty()) return std::move(matches.begin()->second);
  if (listing.empty()) fail(VKD_NO_DEVICE, {"no device with Vulkan 1.1 was found. ", kInstallDriver});
  fail(VKD_NO_DEVICE, {"there is no Vulkan device '", wanted,
                       "'. Give the number or part of the name of one of: ", join(listing, "; ")});
}

}  // namespace vkd
