#include "plan.h"

#include <set>

#include "sizes.h"

namespace vkd {
namespace {

constexpr uint32_t kPlanVersion = 2;
constexpr size_t kMostPushed = 32;  // the 128 bytes that every device has
constexpr uint64_t kLargestBuffer = uint64_t{1} << 48;

void check_plan(bool is_consistent) { check_file(is_consistent, "a plan is inconsistent"); }

size_t count_sizes(const Plan& plan, const Sizes& sizes) {
  return evaluate(sizes, Symbols(plan.symbols.size(), 1)).size();
}

void check_buffer(const Plan& plan, const Buffer& buffer) {
  const std::set<std::string> roles = {"weight", "packed", "state", "input",  "output",
                                       "arena",  "sizes",  "fault", "report", "image"};
  if (!roles.count(buffer.role)) {
    fail(VKD_BAD_FILE, {"a plan has a kind of buffer that this library does not know. Upgrade vkdelegate"});
  }
  check_plan(buffer.size <= kLargestBuffer && buffer.image.size() == (buffer.role == "image" ? 4 : 0));
  if (buffer.role == "sizes") check_plan(buffer.size >= plan.symbols.size() * sizeof(int32_t));
  if (buffer.role == "report") check_plan(buffer.size >= sizeof(int32_t));
  if (buffer.role == "fault") check_plan(buffer.size == sizeof(uint32_t) || buffer.size == 2 * sizeof(uint32_t));
}

void check_port(const Plan& plan, const Port& port, const char* role) {
  check_plan(item_at(plan.buffers, port.buffer)->role == role && dtype_named(port.dtype) != VKD_NONE);
  const size_t rank = count_sizes(plan, port.shape);
  check_plan(rank <= VKD_MAX_RANK);
  if (!port.equals.empty()) check_plan(count_sizes(plan, port.equals) == 1 && rank == 0 && port.dtype == "int64");
}

void check_dispatch(const Plan& plan, const Dispatch& dispatch) {
  const std::string& kinds = item_at(plan.shaders, dispatch.shader)->bindings;
  check_plan(dispatch.bindings.size() == 3 * kinds.size() && count_sizes(plan, dispatch.groups) == 1);
  for (const auto& other : dispatch.alternatives) {
    check_plan(item_at(plan.shaders, other->shader)->bindings == kinds && count_sizes(plan, other->groups) == 1);
    count_sizes(plan, other->guard);
  }
  auto kind = kinds.begin();
  for (const Range& range : ranges_of(dispatch)) {
    const Buffer& buffer = *item_at(plan.buffers, static_cast<int64_t>(range.buffer));
    check_plan((*kind++ == 'b') == buffer.image.empty() && range.offset % kBindingAlignment == 0);
    check_plan(range.size && range.size <= buffer.size && range.offset <= buffer.size - range.size);
  }
}

void check(const Plan& plan) {
  check_plan(plan.needs && pushed_count(plan) <= kMostPushed);
  count_sizes(plan, plan.guard);
  for (const auto& symbol : plan.symbols) check_plan(symbol->low <= symbol->high);
  for (const uint32_t symbol : plan.pushed) item_at(plan.symbols, symbol);
  for (const auto& buffer : plan.buffers) check_buffer(plan, *buffer);
  for (const auto& port : plan.inputs) check_port(plan, *port, "input");
  for (const auto& port : plan.outputs) check_port(plan, *port, "output");
  for (const auto& shader : plan.shaders) check_plan(shader->bindings.find_first_not_of("bsi") == std::string::npos);
  for (const auto& dispatch : plan.setup) check_dispatch(plan, *dispatch);
  for (const auto& dispatch : plan.dispatches) check_dispatch(plan, *dispatch);
  for (const auto& condition : plan.conditions) check_plan(count_sizes(plan, condition->margin) == 1);
  for (const auto& loop : plan.loops) {
    check_plan(count_sizes(plan, loop->steps) == 1);
    for (const uint32_t flag : loop->flag) check_plan(item_at(plan.buffers, flag)->role == "report");
  }
  for (const auto& measure : plan.measures) {
    check_plan(measure->symbol < plan.symbols.size() && item_at(plan.buffers, measure->buffer)->role == "report");
  }
}

void upgrade_from_version_1(Plan& plan) {
  plan.faults.push_back(std::make_unique<vkdelegate::plan::FaultT>());
  plan.faults.back()->message =
      "an index is out of range for an embedding, gather or scatter in the model. "
      "Check the integer inputs, such as token ids, against the model's sizes";
  for (const auto& buffer : plan.buffers) plan.changes_state |= buffer->role == "state";
}

}  // namespace

std::vector<Range> ranges_of(const Dispatch& dispatch) {
  const std::vector<uint64_t>& words = dispatch.bindings;
  std::vector<Range> ranges;
  for (size_t n = 0; n < words.size(); n += 3) ranges.push_back({words[n], words[n + 1], words[n + 2]});
  return ranges;
}

size_t pushed_count(const Plan& plan) {
  std::vector<size_t> ends = {plan.dispatches.size()};  // of all dispatches, and of the loops that are open
  size_t position = 0, most = 1;
  for (const auto& loop : plan.loops) {
    while (ends.size() > 1 && ends.back() <= loop->first) ends.pop_back();
    check_plan(position <= loop->first && loop->first < loop->end && loop->end <= ends.back());
    position = loop->first;
    ends.push_back(loop->end);
    most = std::max(most, ends.size());
  }
  return plan.pushed.size() + most;
}

Tables<Plan> read_plans(const Bytes& bytes) {
  auto root = unpack<vkdelegate::plan::PlansT>(bytes, "VKDP");
  check_version("plan", root.version, kPlanVersion);
  check_plan(!root.plans.empty());
  for (const auto& plan : root.plans) {
    const Plan& general = *root.plans.back();
    check_plan(plan->inputs.size() == general.inputs.size() && plan->outputs.size() == general.outputs.size());
    check(*plan);
    if (root.version == 1) upgrade_from_version_1(*plan);
  }
  return std::move(root.plans);
}

}  // namespace vkd
