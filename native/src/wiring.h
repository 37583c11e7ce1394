// How a method's calls fit together, and the signature that follows from that.
#pragma once

#include <deque>

#include "plan.h"
#include "program_file.h"

namespace vkd {

struct Wiring {
  // `plans` has an entry for each step, which is null for an operator on numbers. In a file from ExecuTorch's own
  // flow no checksum covers the method, so this checks it against them.
  Wiring(const MethodSource& method, const std::vector<const ChosenPlans*>& plans);
  Wiring(const Wiring&) = delete;  // the parameters point at the names
  Wiring& operator=(const Wiring&) = delete;

  std::set<int32_t> read;        // the slots that any step reads
  std::set<int32_t> with_ports;  // those that a plan describes
  std::map<int32_t, std::string> input_names;
  std::deque<std::string> output_names;
  std::vector<vkd_parameter> inputs, outputs;
};

}  // namespace vkd
