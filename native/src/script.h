// The recordings of one run. There is just one, unless a loop goes on until its data says so.
#pragma once

#include "launches.h"

namespace vkd {

class Script {
 public:
  Script(Device& device, const Plan& plan, const BoundDispatches& bound, Symbols symbols)
      : device_(device), plan_(plan), bound_(bound), symbols_(std::move(symbols)) {
    record(parts_, 0, plan.dispatches.size(), 0);
  }

  // For whatever the run needs after its dispatches.
  Recording& ending() { return last_recording(parts_); }

  // `regions` has one for each of the plan's buffers. It stops early once `has_fault`.
  void run(const std::vector<Region>& regions, const std::function<bool()>& has_fault, double loop_seconds) {
    const auto start = std::chrono::steady_clock::now();
    const std::function<void(const Part&)> run_part = [&](const Part& part) {
      if (part.recording) return part.recording->run();
      int32_t& flag = *regions[part.flag].words();
      for (bool goes_on = true; goes_on && !has_fault(); goes_on = flag != 0) {
        if (std::chrono::steady_clock::now() - start > std::chrono::duration<double>(loop_seconds)) {
          fail(VKD_FAILED, {"a loop in the model has not ended in time. Check its condition, or raise `loop_seconds`"});
        }
        flag = 0;
        for (const Part& inner : part.body) run_part(inner);
      }
    };
    for (const Part& part : parts_) run_part(part);
  }

 private:
  // A recording, or else parts that are run again while they leave the report buffer `flag` other than 0.
  struct Part {
    std::unique_ptr<Recording> recording;
    uint32_t flag = 0;
    std::vector<Part> body;
  };

  Recording& last_recording(std::vector<Part>& parts) {
    if (parts.empty() || !parts.back().recording) parts.push_back({std::make_unique<Recording>(device_)});
    return *parts.back().recording;
  }

  // The dispatches from `first` up to `end`. The loops before `first_loop` hold them, or have ended.
  void record(std::vector<Part>& parts, size_t first, size_t end, size_t first_loop) {
    const auto record_up_to = [&](size_t stop) {
      for (; first < stop; ++first) bound_.record(last_recording(parts), first, symbols_, steps_);
    };
    for (size_t n = first_loop; n < plan_.loops.size() && plan_.loops[n]->first < end; ++n) {
      const auto& loop = *plan_.loops[n];
      if (loop.first < first) continue;  // it is inside an earlier one
      record_up_to(loop.first);
      if (!loop.flag.empty()) parts.push_back({nullptr, loop.flag[0]});
      const int64_t count = evaluate(loop.steps, symbols_)[0];
      check_file(count <= INT32_MAX, "a loop is impossibly long");
      for (steps_.push_back(0); steps_.back() < count; ++steps_.back()) {
        record(loop.flag.empty() ? parts : parts.back().body, loop.first, loop.end, n + 1);
      }
      steps_.pop_back();
      first = loop.end;
    }
    record_up_to(end);
  }

  Device& device_;
  const Plan& plan_;
  const BoundDispatches& bound_;
  const Symbols symbols_;
  std::vector<int32_t> steps_;  // of the loops that are being recorded
  std::vector<Part> parts_;
};

}  // namespace vkd
