// The Vulkan loader, which is opened at run time, so that an app starts on a device that has none.
#pragma once

// Under a name of its own, since an app may link another version of Vulkan-Hpp.
namespace vkd_vulkan {}
namespace vk = vkd_vulkan;
#define VULKAN_HPP_NAMESPACE vkd_vulkan
#define VK_NO_PROTOTYPES
#define VULKAN_HPP_ENABLE_DYNAMIC_LOADER_TOOL 0            // it knows fewer places to look
#define VULKAN_HPP_ASSERT(condition) static_cast<void>(0)  // nothing may abort
#include <vulkan/vulkan_raii.hpp>

#include "error.h"

namespace vkd {

constexpr char kInstallDriver[] =
    "Install the GPU's Vulkan driver (Debian: `apt install libvulkan1 mesa-vulkan-drivers`)";
constexpr char kSaveMemory[] =
    "Close other programs, or export with precision=\"fp16\", quantized weights or smaller shapes";

vk::raii::Instance open_instance();

// `wanted` is a device's number or part of its name. If it is empty, the most capable kind is taken.
vk::raii::PhysicalDevice pick_device(const vk::raii::Instance& instance, const std::string& wanted);

}  // namespace vkd
