// A method whose every instruction is a call of this delegate, or an operator on numbers.
#pragma once

#include "partition.h"
#include "wiring.h"

namespace vkd {

class Method {
 public:
  Method(const MethodSource& source, Session& session, const FindWeight& find_weight)
      : wiring(source, session.target), source_(source) {
    for (const auto& [step, chosen] : wiring.calls) partitions_.try_emplace(step, chosen.plans, session, find_weight);
  }

  // The outputs last until the next run.
  const std::vector<Tensor>& run(const std::vector<Tensor>& inputs) {
    // An input may be an output of the last run. So unless one call reads the inputs and nothing else does, they are
    // copied before any result can overwrite them.
    const bool is_direct = source_.steps.size() == 1 && source_.writes.empty();
    std::map<int32_t, Tensor> values;
    for (size_t n = 0; n < inputs.size(); ++n) {
      const int32_t slot = source_.inputs[n];
      if (wiring.signature.inputs[n].dtype == VKD_NONE) continue;
      if (!wiring.ports.count(slot)) check_input(wiring.signature.inputs[n], slot, inputs[n]);
      values[slot] = is_direct && !source_.returns(slot) ? inputs[n] : inputs[n].copy();
    }
    const auto value = [&](int32_t slot) { return values.count(slot) ? values[slot] : source_.slots[slot].value; };

    for (const Step& step : source_.steps) {
      const std::vector<int32_t>& slots = step.arguments;
      if (step.compute) {
        values[slots.back()] = step.compute(value(slots.front()), value(slots[slots.size() - 2]));
        continue;
      }
      Partition& call = partitions_.at(&step);
      std::vector<Tensor> operands(call.general().inputs.size());
      auto slot = slots.begin();
      for (Tensor& operand : operands) operand = value(*slot++);
      for (const Tensor& result : call.run(operands)) values[*slot++] = result;
    }

    // Writing a mutated input may change such an output too.
    const auto result = [&](int32_t slot) { return source_.writes.empty() ? value(slot) : value(slot).copy(); };
    std::vector<Tensor> outputs;
    std::map<int32_t, Tensor> written;
    for (const int32_t slot : source_.outputs) outputs.push_back(result(slot));
    for (const auto& [input, slot] : source_.writes) written[input] = result(slot);
    for (size_t n = 0; n < inputs.size(); ++n) {
      if (!written.count(source_.inputs[n])) continue;
      const Tensor& changed = written[source_.inputs[n]];
      check_file(changed.bytes() == inputs[n].bytes(), "a mutated input changes its size");
      store_in_order(changed, {}, inputs[n].data);
    }
    return outputs_ = std::move(outputs);
  }

  const Wiring wiring;

 private:
  // For one that no plan checks: it is unused, returned as it is, or fixed at export.
  void check_input(const vkd_parameter& expected, int32_t slot, const Tensor& input) const {
    const Shape low(expected.min_shape, expected.min_shape + expected.rank);
    const Shape high(expected.max_shape, expected.max_shape + expected.rank);
    const Shape& shape = input.shape;
    if (input.dtype != expected.dtype ||
        !std::equal(low.begin(), low.end(), shape.begin(), shape.end(), std::less_equal()) ||
        !std::equal(shape.begin(), shape.end(), high.begin(), std::less_equal())) {
      fail(VKD_BAD_ARGUMENT, {wrong_input(expected.name, describe(expected.dtype, low, high), describe(input))});
    }
    const Slot& example = source_.slots[slot];
    if (!example.is_tensor && example.value.data && !wiring.read.count(slot) &&
        std::memcmp(input.data, example.value.data, input.bytes()) != 0) {
      fail(VKD_BAD_ARGUMENT, {"input '", expected.name, "' was fixed at export. Pass the value that the example had"});
    }
  }

  const MethodSource& source_;
  std::map<const Step*, Partition> partitions_;
  std::vector<Tensor> outputs_;
};

}  // namespace vkd
