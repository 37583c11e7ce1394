// One delegate call, with its plans.
#pragma once

#include "executable.h"

namespace vkd {

// The last plan and those for named sizes are loaded at once, and any other by the first run that fits it.
class Partition {
 public:
  Partition(const Data& payload, Session& session, FindWeight find_weight);

  // The outputs are the device's own memory, which the next run overwrites.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);

  // Its ports describe the call.
  const Plan& general() const { return *chosen.plans.back(); }

  const ChosenPlans chosen;

 private:
  Executable& loaded(size_t number);

  Session& session_;
  const FindWeight find_weight_;
  Workspace workspace_;
  std::vector<std::unique_ptr<Executable>> executables_;
};

}  // namespace vkd
