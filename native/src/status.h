// Where exceptions end, since none may reach an app.
#pragma once

#include <cstdio>

#include "instance.h"

namespace vkd {

// An array, since writing a message must not fail, and some systems cannot destroy a thread's own objects in a library.
using Text = std::array<char, 2048>;

// Runs `action`. If that fails, `message` gets the cause and the fix.
template <typename Action>
vkd_status status_of(const Action& action, Text& message) noexcept {
  const auto report = [&](vkd_status status, const char* cause, const char* fix = "") {
    std::snprintf(message.data(), message.size(), "%s%s%s", cause, *fix ? ". " : "", fix);
    return status;
  };
  try {
    action();
    return VKD_OK;
  } catch (const Error& error) {
    return report(error.status, error.what());
  } catch (const vk::SystemError& error) {
    switch (error.code().value()) {
      case VK_ERROR_OUT_OF_HOST_MEMORY:
      case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return report(VKD_OUT_OF_MEMORY, error.what(), kSaveMemory);
      case VK_ERROR_DEVICE_LOST:
        return report(VKD_DEVICE_LOST, error.what(), "The device was lost. Close the program, and open it again");
      case VK_ERROR_INCOMPATIBLE_DRIVER:
        return report(VKD_NO_DEVICE, error.what(), kInstallDriver);
      default:
        return report(VKD_FAILED, error.what(), "Update the Vulkan driver, or exclude features");
    }
  } catch (const std::bad_alloc&) {
    return report(VKD_OUT_OF_MEMORY, "the host has run out of memory", kSaveMemory);
  } catch (const std::exception& error) {
    return report(VKD_FAILED, error.what());
  }
}

}  // namespace vkd
