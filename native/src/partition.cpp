#include "partition.h"

namespace vkd {

Partition::Partition(const Data& payload, Session& session, FindWeight find_weight)
    : chosen(choose_plans(payload, session.target)),
      session_(session),
      find_weight_(std::move(find_weight)),
      executables_(chosen.plans.size()) {
  loaded(chosen.plans.size() - 1);  // first, since its buffers are the largest
  for (size_t number = 0; number < chosen.plans.size(); ++number) {
    if (chosen.plans[number]->is_named) loaded(number);
  }
}

Executable& Partition::loaded(size_t number) {
  std::unique_ptr<Executable>& executable = executables_[number];
  if (!executable) executable = std::make_unique<Executable>(*chosen.plans[number], session_, find_weight_, workspace_);
  return *executable;
}

std::vector<Tensor> Partition::run(const std::vector<Tensor>& inputs) {
  for (size_t number = 0; number < chosen.plans.size(); ++number) {
    const Plan& plan = *chosen.plans[number];
    const std::optional<Symbols> symbols = solve(plan, inputs);
    if (symbols && are_not_negative(plan.guard, *symbols)) return loaded(number).run(inputs, *symbols);
  }
  std::string problem;
  check_file(!solve(general(), inputs, &problem), "its last plan has a guard");
  fail(VKD_BAD_ARGUMENT, {problem});
}

}  // namespace vkd
