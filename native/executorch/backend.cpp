// Registers "VkDelegate" with ExecuTorch's C++ runtime, which then runs files that mix it with other operators.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <list>

#include "partition.h"
#include "status.h"

namespace vkd {
namespace {

namespace et = executorch::runtime;

// What the methods of one loaded program share. ExecuTorch does not say which program a call belongs to. Its methods
// get the same map of named data, or with .ptd files each its own, whose keys still lie in the program's own bytes.
struct Program {
  explicit Program(const vkd_options& options) : session(options) {}

  Session session;
  std::mutex mutex;
  std::multimap<std::string, const void*> calls;  // the method and the map of each one that is loaded
  const char* first_key = nullptr;
};

struct Call {
  std::shared_ptr<Program> program;
  std::multimap<std::string, const void*>::iterator entry;
  Tables<Plan> plans;
  std::optional<Partition> partition;
  ~Call();
};

std::mutex& registry_mutex() {
  static std::mutex mutex;
  return mutex;
}

Call::~Call() {
  const std::lock_guard lock(registry_mutex());
  if (program) program->calls.erase(entry);
}

vkd_options options_of(const et::BackendInitContext& context) {
  const auto option = [&](const char* name) {
    const auto value = context.get_runtime_spec<const char*>(name);
    return value.ok() ? value.get() : nullptr;
  };
  return {option("device"), option("cache_folder"), option("excluded_features")};
}

void join_program(Call& call, const et::BackendInitContext& context) {
  static std::list<std::weak_ptr<Program>> programs;
  const et::NamedDataMap* map = context.get_named_data_map();
  const std::string method = or_empty(context.get_method_name());
  const char* first_key = map && map->get_key(0).ok() ? map->get_key(0).get() : nullptr;

  const std::lock_guard lock(registry_mutex());
  programs.remove_if([](const auto& program) { return program.expired(); });
  std::shared_ptr<Program> found;
  for (const auto& known : programs) {
    const std::shared_ptr<Program> program = known.lock();
    if (!program || !first_key || program->first_key != first_key) continue;
    const auto& calls = program->calls;
    const bool has_map =
        std::any_of(calls.begin(), calls.end(), [&](const auto& other) { return other.second == map; });
    if (has_map || (!found && !calls.count(method))) found = program;
    if (has_map) break;
  }
  if (!found) {
    found = std::make_shared<Program>(options_of(context));
    found->first_key = first_key;
    programs.push_back(found);
  }
  call.entry = found->calls.emplace(method, map);
  call.program = found;
}

Data read_weight(const et::NamedDataMap* map, const std::string& key) {
  auto found = map ? map->get_data(key.c_str()) : et::Error::NotFound;
  if (!found.ok())
    fail(VKD_BAD_FILE, {"the program lacks the data of weight ", key, ". Give ExecuTorch its .ptd files"});
  const auto buffer = std::make_shared<et::FreeableBuffer>(std::move(found.get()));
  return Data::of_memory(buffer->data(), buffer->size(), buffer);
}

DimOrder order_of(const executorch::aten::Tensor& tensor) {
  return {tensor.dim_order().begin(), tensor.dim_order().end()};
}

Tensor read_value(const et::EValue& value) {
  if (value.isInt()) return scalar(VKD_INT64, value.toInt());
  if (value.isBool()) return scalar(VKD_BOOL, value.toBool());
  if (value.isDouble()) return scalar(VKD_FLOAT64, value.toDouble());
  check_file(value.isTensor(), "an argument is neither a tensor nor a number");
  const auto& tensor = value.toTensor();
  const Tensor stored{static_cast<vkd_dtype>(tensor.scalar_type()),
                      {tensor.sizes().begin(), tensor.sizes().end()},
                      tensor.mutable_data_ptr()};
  if (!stored.data && stored.bytes()) fail(VKD_BAD_ARGUMENT, {"an input has no data. Set every input of the method"});
  return to_row_major(stored, order_of(tensor));
}

void write_value(const Tensor& result, et::EValue& value) {
  if (!value.isTensor()) {
    check_file(result.shape.empty(), "a result is not a number");
    if (result.dtype == VKD_INT64) value = result.first<int64_t>();
    if (result.dtype == VKD_BOOL) value = result.first<uint8_t>() != 0;
    if (result.dtype == VKD_FLOAT64) value = result.first<double>();
    return;
  }
  auto& tensor = value.toTensor();
  check_file(static_cast<vkd_dtype>(tensor.scalar_type()) == result.dtype,
             "a result has another dtype than its tensor");
  const std::vector<executorch::aten::SizesType> sizes(result.shape.begin(), result.shape.end());
  if (et::resize_tensor(tensor, et::ArrayRef(sizes.data(), sizes.size())) != et::Error::Ok) {
    fail(VKD_BAD_ARGUMENT, {"a result would be ", describe(result), ", beyond its exported bounds"});
  }
  if (!tensor.mutable_data_ptr() && result.bytes()) fail(VKD_BAD_ARGUMENT, {"an output has no memory. Give it some"});
  store_in_order(result, order_of(tensor), tensor.mutable_data_ptr());
}

// ExecuTorch's errors carry no text, so that goes to its log.
template <typename Action>
et::Error guarded(const Action& action) {
  Text message;
  const vkd_status status = status_of(action, message);
  if (status != VKD_OK) {
    et::internal::logf(et::LogLevel::Error, et::internal::get_log_timestamp(), "VkDelegate", "", 0, "%s",
                       message.data());
  }
  switch (status) {  // clang-format off
    case VKD_OK: return et::Error::Ok;
    case VKD_BAD_ARGUMENT: return et::Error::InvalidArgument;
    case VKD_BAD_FILE: return et::Error::InvalidProgram;
    case VKD_NO_DEVICE:
    case VKD_NO_PLAN: return et::Error::DelegateInvalidCompatibility;
    case VKD_OUT_OF_MEMORY: return et::Error::DelegateMemoryAllocationFailed;
    default: return et::Error::Internal;
  }  // clang-format on
}

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* payload,
                                       et::ArrayRef<et::CompileSpec> /*specs*/) const override {
    std::unique_ptr<Call> call;
    const et::Error error = guarded([&] {
      call = std::make_unique<Call>();
      join_program(*call, context);
      const std::lock_guard lock(call->program->mutex);
      Session& session = call->program->session;
      call->plans = choose_plans(Data::of_memory(payload->data(), payload->size()), session.target).plans;
      call->partition.emplace(call->plans, session, [map = context.get_named_data_map()](const std::string& key) {
        return read_weight(map, key);
      });
    });
    payload->Free();
    if (error != et::Error::Ok) return error;
    return call.release();
  }

  et::Error execute(et::BackendExecutionContext& /*context*/, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    Call& call = *static_cast<Call*>(handle);
    return guarded([&] {
      const Plan& plan = call.partition->general();
      check_file(arguments.size() == plan.inputs.size() + plan.outputs.size(), "a call does not match its graph");
      const std::lock_guard lock(call.program->mutex);
      call.program->session.change_whole_or_spoil([&] {
        auto* argument = arguments.begin();
        std::vector<Tensor> inputs(plan.inputs.size());
        for (Tensor& input : inputs) input = read_value(**argument++);
        for (const Tensor& result : call.partition->run(inputs)) write_value(result, **argument++);
      });
    });
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Call*>(handle); }
};

Backend backend;

}  // namespace
}  // namespace vkd

// The CMake target asks the linker for this symbol, which nothing else refers to.
extern "C" const bool vkd_executorch_is_registered =
    executorch::runtime::register_backend({"VkDelegate", &vkd::backend}) == executorch::runtime::Error::Ok;
