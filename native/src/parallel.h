#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace vkd {

// Calls `task` with each number below `count`, in order, on a few threads. It also gets the number of its thread.
// After a failure no task starts, and the failure is thrown once the others have ended.
inline void in_parallel(size_t count, size_t most_threads, const std::function<void(size_t, size_t)>& task) {
  std::atomic<size_t> next = 0;
  const auto work = [&](size_t thread) {
    try {
      for (size_t number = next++; number < count; number = next++) task(number, thread);
    } catch (...) {
      next = count;
      throw;
    }
  };
  static const size_t cores = std::thread::hardware_concurrency();
  std::vector<std::future<void>> helpers;
  for (size_t n = 1; n < std::min({count, most_threads, cores}); ++n) {
    helpers.push_back(std::async(std::launch::async, work, n));
  }
  work(0);
  for (auto& helper : helpers) helper.get();
}

}  // namespace vkd
