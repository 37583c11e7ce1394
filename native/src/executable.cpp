#include "executable.h"

#include "parallel.h"

namespace vkd {
namespace {

constexpr size_t kRememberedSizes = 512;
// Above this size, a copy moves an output over the bus faster than the shader's own writes.
constexpr uint64_t kLargestDirectOutput = 64 << 10;
// One core fills a fraction of the bus. Below this share, starting a thread costs more than it saves.
constexpr size_t kBytesPerThread = 2 << 20, kCopyThreads = 4;

void copy_input(const Tensor& input, void* destination) {
  const size_t bytes = input.bytes();
  if (!bytes) return;
  const size_t parts = std::clamp<size_t>(bytes / kBytesPerThread, 1, kCopyThreads), step = bytes / parts + 1;
  in_parallel(parts, parts, [&](size_t part, size_t) {
    const size_t start = part * step;
    std::memcpy(static_cast<uint8_t*>(destination) + start, static_cast<uint8_t*>(input.data) + start,
                std::min(step, bytes - start));
  });
}

std::set<size_t> shaping_symbols(const Plan& plan) {
  std::set<size_t> symbols(plan.pushed.begin(), plan.pushed.end());
  for (const auto& port : plan.outputs) symbols.merge(symbols_in(port->shape));
  for (const auto& loop : plan.loops) symbols.merge(symbols_in(loop->steps));
  for (const auto& dispatch : plan.dispatches) {
    symbols.merge(symbols_in(dispatch->groups));
    for (const auto& other : dispatch->alternatives) {
      symbols.merge(symbols_in(other->guard));
      symbols.merge(symbols_in(other->groups));
    }
  }
  return symbols;
}

}  // namespace

Executable::Executable(const Plan& plan, Session& session, const FindWeight& find_weight, Workspace& workspace)
    : plan_(plan), session_(session), device_(*session.device), shaping_(shaping_symbols(plan)) {
  for (const auto& buffer : plan.buffers) regions_.push_back({buffer->size});
  // Whatever writes state reads the fault first, so then it has to be near the device.
  fault_ = place(workspace, plan.changes_state ? Placement::kHostWrites : Placement::kHost, numbers_of("fault"));
  load(find_weight);
  place(workspace, Placement::kDevice, numbers_of("arena"));
  place(workspace, Placement::kHost, numbers_of("report"));
  place(workspace, Placement::kHostWrites, numbers_of("input"));
  sizes_ = place(workspace, Placement::kHostWrites, numbers_of("sizes"));
  place_outputs(workspace);
  create_images();
  bound_.emplace(device_, plan, plan.dispatches, pipelines_, regions_);
}

std::vector<size_t> Executable::numbers_of(const char* role) const {
  std::vector<size_t> numbers;
  for (size_t n = 0; n < plan_.buffers.size(); ++n) {
    if (plan_.buffers[n]->role == role) numbers.push_back(n);
  }
  return numbers;
}

// An earlier plan's region for the same use serves if it is large enough. Gives the last one, if there is any.
Region Executable::place(Workspace& workspace, Placement placement, const std::vector<size_t>& numbers) {
  std::vector<Region*> shared, wanting;
  for (const size_t number : numbers) {
    const Buffer& buffer = *plan_.buffers[number];
    Region* region = shared.emplace_back(&workspace[{placement, buffer.role, shared.size()}]);
    if (region->block && region->size >= buffer.size) continue;
    *region = {buffer.size};
    wanting.push_back(region);
  }
  allocate(device_, wanting, placement);
  for (size_t n = 0; n < numbers.size(); ++n) regions_[numbers[n]] = shared[n]->part(0, regions_[numbers[n]].size);
  return numbers.empty() ? Region() : regions_[numbers.back()];
}

// Builds the pipelines while the weights travel, and then packs those, unless an earlier plan has.
void Executable::load(const FindWeight& find_weight) {
  auto building = std::async(std::launch::async,
                             [&] { return build_pipelines(device_, plan_, session_.target, session_.cache_folder); });
  std::set<uint64_t> bound_in_runs;
  for (const auto& dispatch : plan_.dispatches) {
    for (const Range& range : ranges_of(*dispatch)) bound_in_runs.insert(range.buffer);
  }
  std::vector<size_t> lasting, passing;
  bool needs_setup = false;
  for (const char* role : {"weight", "packed", "state"}) {
    for (const size_t number : numbers_of(role)) {
      if (const Region& loaded = session_.shared(*plan_.buffers[number]); loaded.block) {
        regions_[number] = loaded;
      } else if (bound_in_runs.count(number)) {
        lasting.push_back(number);
        needs_setup |= plan_.buffers[number]->role == "packed";
      } else {
        passing.push_back(number);
      }
    }
  }
  session_.load(plan_, lasting, regions_, find_weight);
  if (needs_setup) session_.load(plan_, passing, regions_, find_weight);  // apart, so that they share no block
  pipelines_ = building.get();

  if (needs_setup) {
    const BoundDispatches setup(device_, plan_, plan_.setup, pipelines_, regions_);
    Recording recording(device_);
    for (size_t n = 0; n < plan_.setup.size(); ++n) setup.record(recording, n, Symbols(plan_.symbols.size()), {});
    std::fill_n(fault_.host(), fault_.size, 0);
    recording.run();
    check_fault();
  }
  for (const size_t number : lasting) session_.shared(*plan_.buffers[number]) = regions_[number];
  for (const size_t number : passing) regions_[number] = {};
}

void Executable::place_outputs(Workspace& workspace) {
  place(workspace, Placement::kHost, numbers_of("output"));
  std::vector<size_t> staged;
  for (const auto& port : plan_.outputs) {
    // A copy is recorded before a size from data is known, so it would have to move all that the bound allows.
    const auto is_used = [&](const auto& measure) { return symbols_in(port->shape).count(measure->symbol); };
    if (std::any_of(plan_.measures.begin(), plan_.measures.end(), is_used)) continue;
    const Region& region = regions_[port->buffer];
    if (region.block->is_on_device || region.size <= kLargestDirectOutput) continue;
    if (landings_.emplace(port->buffer, region).second) staged.push_back(port->buffer);
  }
  place(workspace, Placement::kDevice, staged);
}

void Executable::create_images() {
  if (numbers_of("image").empty()) return;
  Recording recording(device_);
  for (const size_t number : numbers_of("image")) {
    regions_[number].block = create_image(device_, plan_.buffers[number]->image);
    recording.prepare(*regions_[number].block);
  }
  recording.run();
}

Tensor Executable::view(const Port& port, const Symbols& symbols) const {
  const auto landing = landings_.find(port.buffer);
  const Region& region = landing == landings_.end() ? regions_[port.buffer] : landing->second;
  Tensor tensor{dtype_named(port.dtype), evaluate(port.shape, symbols), region.host()};
  check_file(tensor.bytes() <= region.size, "a tensor is larger than its buffer");
  return tensor;
}

Script& Executable::script_for(const Symbols& symbols) {
  Symbols key;
  for (const size_t symbol : shaping_) key.push_back(symbols[symbol]);
  if (const auto found = scripts_.find(key); found != scripts_.end()) return *found->second;
  if (scripts_.size() == kRememberedSizes) scripts_.clear();

  auto script = std::make_unique<Script>(device_, plan_, *bound_, symbols);
  if (!landings_.empty()) script->ending().order_all();
  for (const auto& port : plan_.outputs) {
    if (!landings_.count(port->buffer)) continue;
    script->ending().copy(regions_[port->buffer].part(0, view(*port, symbols).bytes()), landings_[port->buffer]);
  }
  return *(scripts_[key] = std::move(script));
}

void Executable::check_fault() const {
  if (const int64_t code = fault_code()) fail(VKD_BAD_ARGUMENT, {item_at(plan_.faults, code - 1)->message});
}

std::vector<Tensor> Executable::run(const std::vector<Tensor>& inputs, Symbols symbols) {
  for (const auto& condition : plan_.conditions) {
    if (are_not_negative(condition->margin, symbols)) continue;
    fail(VKD_BAD_ARGUMENT, {"the model, as it was exported, requires ", condition->text, ". Change the inputs' sizes"});
  }
  Script& script = script_for(symbols);
  for (size_t n = 0; n < inputs.size(); ++n) copy_input(inputs[n], view(*plan_.inputs[n], symbols).data);
  if (sizes_.block) std::copy(symbols.begin(), symbols.end(), sizes_.words());
  std::fill_n(fault_.host(), fault_.size, 0);

  session_.state_version += plan_.changes_state;
  script.run(
      regions_, [&] { return fault_code() != 0; }, session_.loop_seconds);
  // A plan of version 1 has no word to say that a failed run has spared the state.
  if (fault_code() && fault_.size > sizeof(int32_t) && !fault_.words()[1])
    session_.state_version -= plan_.changes_state;
  check_fault();

  for (const auto& measure : plan_.measures) symbols[measure->symbol] = *regions_[measure->buffer].words();
  std::vector<Tensor> outputs;
  for (const auto& port : plan_.outputs) outputs.push_back(view(*port, symbols));
  return outputs;
}

}  // namespace vkd
