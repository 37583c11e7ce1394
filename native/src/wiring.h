// How a method's calls fit together, and the signature that follows from that.
#pragma once

#include <deque>

#include "program_file.h"
#include "sizes.h"

namespace vkd {

// In a file from ExecuTorch's own flow no checksum covers the method, so this checks it against its plans.
class Wiring {
 public:
  Wiring(const MethodSource& method, const Target& target) : method_(method) {
    for (const int32_t slot : method.inputs) define(slot);
    for (const Step& step : method.steps) connect(step, target);
    for (const auto& [input, value] : method.writes) check_defined(value);
    for (const int32_t slot : method.inputs) {
      inputs_.push_back(parameter(slot, ports.count(slot) ? ports[slot].name : text({"input_", inputs_.size()})));
    }
    for (const int32_t slot : method.outputs) outputs_.push_back(parameter(slot, text({"output_", outputs_.size()})));
    signature = {method.name.c_str(), inputs_.size(), inputs_.data(), outputs_.size(), outputs_.data()};
  }
  Wiring(const Wiring&) = delete;  // the signature points into it
  Wiring& operator=(const Wiring&) = delete;

  struct PortSummary {
    std::string name;
    Shape least;  // of each size, in any of the call's plans. The slot has the upper bounds
  };
  std::map<const Step*, ChosenPlans> calls;
  std::map<int32_t, PortSummary> ports;  // of the slots that a plan describes
  std::set<int32_t> read;                // the slots that any step reads
  vkd_method signature{};

 private:
  static void check(bool is_sound) { check_file(is_sound, "the calls of a method do not match their graphs"); }
  void define(int32_t slot) { check(defined_.insert(slot).second); }
  void check_defined(int32_t slot) const {
    check(defined_.count(slot) || !method_.slots[slot].is_tensor || method_.slots[slot].value.owner);
  }

  void connect(const Step& step, const Target& target) {
    const std::vector<int32_t>& arguments = step.arguments;
    size_t input_count = arguments.size() - 1;
    if (!step.compute) {
      const auto& [name, plans, arity] = calls[&step] = choose_plans(step.payload, target);
      input_count = plans.back()->inputs.size();
      check(arguments.size() == input_count + plans.back()->outputs.size());
      check(arity.size() != 2 || (arity[0] == method_.inputs.size() && arity[1] == method_.outputs.size()));
      for (size_t n = 0; n < arguments.size(); ++n)
        ports[arguments[n]] = summarize(plans, n, method_.slots[arguments[n]]);
    }
    for (size_t n = 0; n < input_count; ++n) {
      check_defined(arguments[n]);
      read.insert(arguments[n]);
    }
    for (size_t n = input_count; n < arguments.size(); ++n) define(arguments[n]);
  }

  static PortSummary summarize(const Tables<Plan>& plans, size_t argument, const Slot& slot) {
    PortSummary summary{"", slot.value.shape};
    auto& [name, least] = summary;
    for (const auto& plan : plans) {
      const size_t input_count = plan->inputs.size();
      const Port& port = argument < input_count ? *plan->inputs[argument] : *plan->outputs[argument - input_count];
      const Shape low = bounds_of(port.shape, *plan).first;
      check(low.size() == least.size() && (!slot.is_tensor || dtype_named(port.dtype) == slot.value.dtype));
      check(plan != plans.back() || !symbols_in(port.shape).empty() || low == slot.value.shape);
      for (size_t axis = 0; axis < low.size(); ++axis) least[axis] = std::clamp<int64_t>(low[axis], 0, least[axis]);
      name = port.name;
    }
    return summary;
  }

  vkd_parameter parameter(int32_t slot, const std::string& name) {
    check_defined(slot);
    const Slot& entry = method_.slots[slot];
    const Shape& most = entry.value.shape;
    const Shape least = ports.count(slot) ? ports[slot].least : entry.is_dynamic ? Shape(most.size()) : most;
    vkd_parameter described{names_.emplace_back(name).c_str(), entry.value.dtype, most.size()};
    // ExecuTorch gives no type to an input that is a dynamic integer.
    const bool is_used = read.count(slot) || method_.returns(slot);
    if (described.dtype == VKD_NONE && defined_.count(slot) && is_used) described.dtype = VKD_INT64;
    std::copy(least.begin(), least.end(), described.min_shape);
    std::copy(most.begin(), most.end(), described.max_shape);
    described.is_mutated = method_.writes.count(slot) != 0;
    return described;
  }

  const MethodSource& method_;
  std::set<int32_t> defined_;
  std::deque<std::string> names_;
  std::vector<vkd_parameter> inputs_, outputs_;
};

}  // namespace vkd
