// A logical device, and scopes that own what is created on it.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "adapter.h"

namespace vkd {

class Device {
 public:
  // Programs that ask for a device in the same words share it, until it is lost.
  static std::shared_ptr<Device> open(const std::string& wanted);

  explicit Device(const std::string& wanted);
  ~Device() { vk.DestroyDevice(handle, nullptr); }

  void check(VkResult result, const char* action);

  const Instance vk;
  const Adapter adapter;
  VkDevice handle = nullptr;
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t queue_family = 0;
  VkQueue queue = nullptr;
  std::mutex queue_mutex;
  std::atomic<bool> is_lost = false;
};

// Destroys the objects made through it, newest first.
class Scope {
 public:
  explicit Scope(std::shared_ptr<Device> owner) : device(std::move(owner)), vk(device->vk) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    for (auto release = releases_.rbegin(); release != releases_.rend(); ++release) (*release)();
  }

  template <typename Handle>
  using Destroy = void(VKAPI_PTR*)(VkDevice, Handle, const VkAllocationCallbacks*);

  template <typename Handle, typename Create, typename Info>
  Handle create(Create make, Destroy<Handle> destroy, const Info& info) {
    Handle created{};
    device->check(make(device->handle, &info, nullptr, &created), "create an object");
    return adopt(destroy, created);
  }

  template <typename Handle>
  Handle adopt(Destroy<Handle> destroy, Handle object) {
    const auto release = [destroy, object, owner = device->handle] { destroy(owner, object, nullptr); };
    try {
      const std::lock_guard lock(mutex_);
      releases_.emplace_back(release);
    } catch (...) {
      release();
      throw;
    }
    return object;
  }

  const std::shared_ptr<Device> device;
  const Instance& vk;

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> releases_;
};

}  // namespace vkd
