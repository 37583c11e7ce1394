// One delegate call, with its plans.
#pragma once

#include "executable.h"

namespace vkd {

// The last plan and those for named sizes are loaded at once, and any other by the first run that fits it.
class Partition {
 public:
  Partition(const Tables<Plan>& plans, Session& session, FindWeight find_weight)
      : plans_(plans), session_(session), find_weight_(std::move(find_weight)) {
    loaded(general());  // first, since its buffers are the largest
    for (const auto& plan : plans) {
      if (plan->is_named) loaded(*plan);
    }
  }

  // Its ports describe the call.
  const Plan& general() const { return *plans_.back(); }

  // The outputs are the device's own memory, which the next run overwrites.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs) {
    for (const auto& plan : plans_) {
      const std::optional<Symbols> symbols = solve(*plan, inputs);
      if (symbols && are_not_negative(plan->guard, *symbols)) return loaded(*plan).run(inputs, *symbols);
    }
    std::string problem;
    check_file(!solve(general(), inputs, &problem), "its last plan has a guard");
    fail(VKD_BAD_ARGUMENT, {problem});
  }

 private:
  Executable& loaded(const Plan& plan) {
    return executables_.try_emplace(&plan, plan, session_, find_weight_, workspace_).first->second;
  }

  const Tables<Plan>& plans_;
  Session& session_;
  const FindWeight find_weight_;
  Workspace workspace_;
  std::map<const Plan*, Executable> executables_;
};

}  // namespace vkd
