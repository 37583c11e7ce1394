#include "method.h"

#include "numbers.h"

namespace vkd {
namespace {

using Partitions = std::vector<std::unique_ptr<Partition>>;

Partitions load_calls(const MethodSource& source, Session& session, const FindWeight& find_weight) {
  Partitions partitions;
  for (const Step& step : source.steps) {
    partitions.push_back(step.number_operator.empty() ? std::make_unique<Partition>(step.payload, session, find_weight)
                                                      : nullptr);
  }
  return partitions;
}

std::vector<const ChosenPlans*> plans_of(const Partitions& partitions) {
  std::vector<const ChosenPlans*> plans;
  for (const auto& partition : partitions) plans.push_back(partition ? &partition->chosen : nullptr);
  return plans;
}

}  // namespace

Method::Method(const MethodSource& source, Session& session, const FindWeight& find_weight)
    : source_(source),
      partitions_(load_calls(source, session, find_weight)),
      wiring_(source, plans_of(partitions_)),
      signature_{source.name.c_str(), wiring_.inputs.size(), wiring_.inputs.data(), wiring_.outputs.size(),
                 wiring_.outputs.data()} {}

const Partition* Method::first_call() const {
  for (const auto& partition : partitions_) {
    if (partition) return partition.get();
  }
  return nullptr;
}

// For one that no plan checks: it is unused, returned as it is, or fixed at export.
void Method::check_input(size_t number, const Tensor& input) const {
  const vkd_parameter& expected = wiring_.inputs[number];
  const Shape low(expected.min_shape, expected.min_shape + expected.rank);
  const Shape high(expected.max_shape, expected.max_shape + expected.rank);
  bool fits = input.dtype == expected.dtype && input.shape.size() == expected.rank;
  for (size_t axis = 0; fits && axis < expected.rank; ++axis) {
    fits = low[axis] <= input.shape[axis] && input.shape[axis] <= high[axis];
  }
  if (!fits) {
    fail(VKD_BAD_ARGUMENT,
         {"input '", expected.name, "' must be ", describe(expected.dtype, low, high), ", but is ", describe(input)});
  }
  const Slot& slot = source_.slots[source_.inputs[number]];
  if (!slot.is_tensor && slot.value.data && !wiring_.read.count(source_.inputs[number]) &&
      std::memcmp(input.data, slot.value.data, input.bytes()) != 0) {
    fail(VKD_BAD_ARGUMENT, {"input '", expected.name, "' was fixed at export. Pass the value that the example had"});
  }
}

const std::vector<Tensor>& Method::run(const std::vector<Tensor>& inputs) {
  // An input may be an output of the last run. So unless one call reads the inputs and nothing else does, they are
  // copied before any result can overwrite them.
  const bool is_direct = partitions_.size() == 1 && source_.writes.empty();
  std::map<int32_t, Tensor> values;
  for (size_t n = 0; n < inputs.size(); ++n) {
    const int32_t slot = source_.inputs[n];
    if (wiring_.inputs[n].dtype == VKD_NONE) continue;
    if (!wiring_.with_ports.count(slot)) check_input(n, inputs[n]);
    const bool is_returned = std::count(source_.outputs.begin(), source_.outputs.end(), slot) != 0;
    values[slot] = is_direct && !is_returned ? inputs[n] : inputs[n].copy();
  }
  const auto value = [&](int32_t slot) { return values.count(slot) ? values[slot] : source_.slots[slot].value; };

  for (size_t n = 0; n < partitions_.size(); ++n) {
    const Step& step = source_.steps[n];
    Partition* partition = partitions_[n].get();
    std::vector<Tensor> operands(partition ? partition->general().inputs.size() : step.arguments.size() - 1);
    auto argument = step.arguments.begin();
    for (Tensor& operand : operands) operand = value(*argument++);
    for (const Tensor& result :
         partition ? partition->run(operands) : std::vector{compute_number(step.number_operator, operands)}) {
      values[*argument++] = result;
    }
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
  outputs_ = std::move(outputs);
  return outputs_;
}

}  // namespace vkd
