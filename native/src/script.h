// The recordings of one run. There is just one, unless a loop goes on until its data says so.
#pragma once

#include "launches.h"

namespace vkd {

class Script {
 public:
  Script(std::shared_ptr<Device> device, const Plan& plan, const BoundDispatches& bound, Symbols symbols);

  // For whatever the run needs after its dispatches.
  Recording& ending() { return last_recording(parts_); }

  // `regions` has one for each of the plan's buffers. It stops early once `has_fault`.
  void run(const std::vector<Region>& regions, const std::function<bool()>& has_fault, double loop_seconds);

 private:
  // A recording, or else parts that are run again while they leave the report buffer `flag` other than 0.
  struct Part {
    std::unique_ptr<Recording> recording;
    uint32_t flag = 0;
    std::vector<Part> body;
  };

  Recording& last_recording(std::vector<Part>& parts);
  void record(std::vector<Part>& parts, size_t first, size_t end, size_t first_loop);

  const std::shared_ptr<Device> device_;
  const Plan& plan_;
  const BoundDispatches& bound_;
  const Symbols symbols_;
  std::vector<int32_t> steps_;  // of the loops that are being recorded
  std::vector<Part> parts_;
};

}  // namespace vkd
