#include "wiring.h"

#include "sizes.h"

namespace vkd {
namespace {

void check_wiring(bool is_sound) { check_file(is_sound, "the calls of a method do not match their graphs"); }

const Port& port_at(const Plan& plan, size_t argument) {
  return argument < plan.inputs.size() ? *plan.inputs[argument] : *plan.outputs[argument - plan.inputs.size()];
}

// Of each size of an argument, in any of a call's plans. The slot has the upper bounds.
Shape lower_bounds(const ChosenPlans& chosen, size_t argument, const Slot& slot) {
  Shape least = slot.value.shape;
  for (const auto& plan : chosen.plans) {
    const Port& port = port_at(*plan, argument);
    const Shape low = bounds_of(port.shape, *plan).first;
    check_wiring(low.size() == least.size() && (!slot.is_tensor || dtype_named(port.dtype) == slot.value.dtype));
    check_wiring(plan != chosen.plans.back() || !symbols_in(port.shape).empty() || low == slot.value.shape);
    for (size_t axis = 0; axis < low.size(); ++axis) least[axis] = std::clamp<int64_t>(low[axis], 0, least[axis]);
  }
  return least;
}

}  // namespace

Wiring::Wiring(const MethodSource& method, const std::vector<const ChosenPlans*>& plans) {
  std::set<int32_t> defined(method.inputs.begin(), method.inputs.end());
  check_wiring(defined.size() == method.inputs.size());
  const auto check_defined = [&](int32_t slot) {
    const Slot& entry = method.slots[slot];
    check_wiring(defined.count(slot) || !entry.is_tensor || entry.value.owner);
  };
  std::map<int32_t, Shape> least;
  for (size_t n = 0; n < method.steps.size(); ++n) {
    const std::vector<int32_t>& arguments = method.steps[n].arguments;
    const Plan* plan = plans[n] ? plans[n]->plans.back().get() : nullptr;
    const size_t input_count = plan ? plan->inputs.size() : arguments.size() - 1;
    if (plan) {
      const std::vector<uint32_t>& arity = plans[n]->arity;
      check_wiring(arguments.size() == input_count + plan->outputs.size());
      check_wiring(arity.size() != 2 || (arity[0] == method.inputs.size() && arity[1] == method.outputs.size()));
    }
    for (size_t argument = 0; argument < arguments.size(); ++argument) {
      const int32_t slot = arguments[argument];
      if (argument < input_count) {
        check_defined(slot);
        read.insert(slot);
      } else {
        check_wiring(defined.insert(slot).second);
      }
      if (!plan) continue;
      least[slot] = lower_bounds(*plans[n], argument, method.slots[slot]);
      with_ports.insert(slot);
      input_names[slot] = port_at(*plan, argument).name;
    }
  }
  for (const auto& [input, value] : method.writes) check_defined(value);

  const auto parameter = [&](int32_t slot, const std::string& name) {
    const Slot& entry = method.slots[slot];
    const Shape& most = entry.value.shape;
    const Shape low = least.count(slot) ? least[slot] : entry.is_dynamic ? Shape(most.size()) : most;
    vkd_parameter described{name.c_str(), entry.value.dtype, most.size(), {}, {}, method.writes.count(slot) != 0};
    // ExecuTorch gives no type to an input that is a dynamic integer.
    const bool is_used = read.count(slot) || std::count(method.outputs.begin(), method.outputs.end(), slot);
    if (described.dtype == VKD_NONE && defined.count(slot) && is_used) described.dtype = VKD_INT64;
    std::copy(low.begin(), low.end(), described.min_shape);
    std::copy(most.begin(), most.end(), described.max_shape);
    return described;
  };
  for (const int32_t slot : method.inputs) {
    inputs.push_back(parameter(slot, input_names.emplace(slot, text({"input_", inputs.size()})).first->second));
  }
  for (const int32_t slot : method.outputs) {
    check_defined(slot);
    outputs.push_back(parameter(slot, output_names.emplace_back(text({"output_", outputs.size()}))));
  }
}

}  // namespace vkd
