#include "program_file.h"

#include <set>

#include "sha256.h"
#include "tables.h"

// After tables.h, which sets how vectors are read.
#include "appendix_generated.h"
#include "pte_generated.h"

namespace vkd {
namespace {

namespace pte = vkdelegate::pte;

// Positions in the headers.
constexpr uint64_t kIdentifier = 4, kHeaderMark = 8, kPteSegmentBase = 24, kPtdSegmentBase = 32;
constexpr uint32_t kAppendixVersion = 1;

uint64_t number_at(const Data& data, uint64_t offset) {
  return flatbuffers::ReadScalar<uint64_t>(data.part(offset, sizeof(uint64_t)).bytes().data());
}

std::vector<Data> segments_in(const Data& body, const Tables<pte::SegmentT>& places) {
  std::vector<Data> segments;
  for (const auto& place : places) segments.push_back(body.part(place->offset, place->size));
  return segments;
}

void add_named(const Tables<pte::NamedT>& named, const std::vector<Data>& segments, NamedData& known) {
  for (const auto& item : named) known[item->key] = item_at(segments, item->segment);
}

// Files from ExecuTorch's own flow have no appendix.
void check_appendix(const Bytes& program, const Data& trailing) {
  const std::string magic("\x89VKDA\r\n\0", 8);
  if (!trailing.size() || !trailing.has_at(0, magic.substr(0, std::min<uint64_t>(trailing.size(), magic.size()))))
    return;
  const Bytes bytes = without_checksum(trailing.from(magic.size()).bytes(), "its appendix");
  const auto appendix = unpack<vkdelegate::appendix::AppendixT>(bytes, "VKDA");
  check_version("appendix", appendix.version, kAppendixVersion);
  const Digest digest = sha256(program);
  check_file(appendix.program_digest == hex(sha256({digest.begin(), digest.end()})),
             "the checksum of its program is wrong");
}

struct MethodReader {
  const pte::ProgramT& program;
  const std::vector<Data>& segments;
  const NamedData& named_data;
  const pte::MethodT& stored;
  MethodSource method;
  std::set<std::string> foreign;  // what only ExecuTorch can run

  MethodSource read() && {
    method.name = stored.name;
    method.inputs = slot_numbers(stored.inputs);
    for (const auto& slot : stored.slots) method.slots.push_back(read_slot(slot->content));
    for (const auto& chain : stored.chains) {
      for (const auto& instruction : chain->instructions) read_action(instruction->action);
    }
    if (!foreign.empty()) {
      fail(VKD_UNSUPPORTED, {"'", method.name, "' also needs ", join(foreign, ", "),
                             ". Run it in ExecuTorch's runtime, linked with vkdelegate::executorch"});
    }
    // ExecuTorch lists the mutated inputs before the model's own results.
    check_file(method.writes.size() <= stored.outputs.size(), "a method lacks outputs");
    for (size_t n = method.writes.size(); n < stored.outputs.size(); ++n) {
      const auto write = method.writes.find(slot_numbers(stored.outputs)[n]);
      method.outputs.push_back(write == method.writes.end() ? stored.outputs[n] : write->second);
    }
    return std::move(method);
  }

  const std::vector<int32_t>& slot_numbers(const std::vector<int32_t>& numbers) const {
    for (const int32_t number : numbers) item_at(stored.slots, number);
    return numbers;
  }

  void read_action(const pte::ActionUnion& action) {
    if (const pte::CallT* kernel = action.AsKernel()) {
      read_kernel_call(*item_at(stored.operators, kernel->callee), slot_numbers(kernel->arguments));
    } else if (const pte::CallT* call = action.AsDelegate()) {
      read_delegate_call(*item_at(stored.delegates, call->callee), slot_numbers(call->arguments));
    } else if (!action.AsFree()) {
      foreign.insert("control flow on the CPU");
    }
  }

  void read_kernel_call(const pte::OperatorT& callee, const std::vector<int32_t>& arguments) {
    const std::string name = callee.overload.empty() ? callee.name : callee.name + "." + callee.overload;
    if (const NumberOperator compute = find_number_operator(name)) {
      check_file(arguments.size() >= 2, "an operator lacks arguments");
      method.steps.push_back({compute, {}, arguments});
    } else if (name != "aten::copy_") {
      foreign.insert(name);
    } else if (std::count(method.inputs.begin(), method.inputs.end(), item_at(arguments, 0))) {
      method.writes[arguments[0]] = item_at(arguments, 1);
    } else if (method.slots[arguments[0]].value.bytes()) {  // a copy of no elements is the anchor of backend/anchor.py
      foreign.insert("state on the CPU");
    }
  }

  void read_delegate_call(const pte::DelegateT& callee, const std::vector<int32_t>& arguments) {
    if (callee.backend == "VulkanBackend") {
      fail(VKD_NO_PLAN, {"the file is for ExecuTorch's own Vulkan backend. Convert it with `vkdelegate pack`"});
    }
    if (callee.backend != "VkDelegate") {
      foreign.insert("the " + callee.backend + " delegate");
      return;
    }
    check_file(callee.payload != nullptr, "a part of it is missing");
    const uint32_t index = callee.payload->index;
    const Data payload = callee.payload->is_segment ? item_at(segments, index)
                                                    : Data::of_bytes(item_at(program.inline_payloads, index)->data);
    method.steps.push_back({nullptr, payload, arguments});
  }

  Slot read_slot(const pte::ContentUnion& content) const {
    if (const auto* integer = content.AsInteger()) return {scalar(VKD_INT64, integer->value)};
    if (const auto* boolean = content.AsBoolean()) return {scalar(VKD_BOOL, boolean->value != 0)};
    if (const auto* real = content.AsReal()) return {scalar(VKD_FLOAT64, real->value)};
    const pte::TensorT* tensor = content.AsTensor();
    if (!tensor) return {};

    Tensor value{static_cast<vkd_dtype>(tensor->dtype), {tensor->shape.begin(), tensor->shape.end()}};
    const std::set<uint8_t> axes(tensor->dim_order.begin(), tensor->dim_order.end());
    const size_t rank = value.shape.size();
    check_file(rank <= VKD_MAX_RANK && value.bytes() != UINT64_MAX && tensor->dim_order.size() == rank &&
                   axes.size() == rank && (axes.empty() || *axes.rbegin() < rank),
               "a tensor's shape is impossible");
    const bool is_external = tensor->source && tensor->source->is_external;
    if (!tensor->allocation && (tensor->constant || is_external)) {
      const Data data = (is_external ? find_data(named_data, tensor->source->key) : constant(tensor->constant))
                            .part(0, value.bytes());
      value = Tensor::allocate(value.dtype, value.shape);
      data.read(value.data);
      value = to_row_major(value, tensor->dim_order);
    }
    return {value, true, tensor->is_dynamic != 0};
  }

  Data constant(uint32_t index) const {
    check_file(program.constants != nullptr, "its constants are missing");
    return item_at(segments, program.constants->segment).from(item_at(program.constants->offsets, index));
  }
};

}  // namespace

const Data& find_data(const NamedData& named_data, const std::string& key) {
  const auto found = named_data.find(key);
  if (found != named_data.end()) return found->second;
  fail(VKD_BAD_FILE, {"the file lacks the data of weight ", key,
                      ". If it was exported with its weights in .ptd files, name those in the options or with --data"});
}

NamedData read_ptd(const Data& data) {
  if (!data.has_at(kIdentifier, "FT") || !data.has_at(kHeaderMark, "FH")) {
    fail(VKD_BAD_FILE, {"what was given as weights is not a .ptd file. Name the one that the export wrote"});
  }
  const auto base = number_at(data, kPtdSegmentBase);
  const auto root = unpack<pte::ExternalDataT>(data.part(0, base).bytes(), nullptr);
  NamedData named_data;
  add_named(root.named, segments_in(data.from(base), root.segments), named_data);
  return named_data;
}

ProgramFile read_pte(const Data& data, NamedData external) {
  if (!data.has_at(kIdentifier, "ET")) {
    fail(VKD_BAD_FILE, {"the file is not an ExecuTorch program. Make one with `vkdelegate export`"});
  }
  if (!data.has_at(kIdentifier, "ET12")) {
    fail(VKD_BAD_FILE, {"the file is damaged, or has another format than ET12. Export it with ExecuTorch 1.5 or 1.6"});
  }
  const uint64_t base = data.has_at(kHeaderMark, "eh") ? number_at(data, kPteSegmentBase) : 0;
  const Bytes tables = data.part(0, base ? base : data.size()).bytes();
  const auto program = unpack<pte::ProgramT>(tables, nullptr);
  const std::vector<Data> segments = segments_in(data.from(base), program.segments);
  uint64_t end = base;
  for (const auto& place : program.segments) end = std::max(end, base + place->offset + place->size);
  if (base) check_appendix(tables, data.from(end));

  ProgramFile file{{}, std::move(external)};
  add_named(program.named, segments, file.named_data);
  for (const auto& method : program.methods) {
    file.methods.push_back(MethodReader{program, segments, file.named_data, *method}.read());
  }
  return file;
}

}  // namespace vkd
