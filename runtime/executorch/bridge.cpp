// A backend for ExecuTorch's own runtime that hands every call to Python. bridge.py builds and drives it.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <cstdint>

namespace et = executorch::runtime;

namespace {

using Open = intptr_t (*)(const void* payload, size_t size, const void* named_data);  // 0 on failure
using Run = bool (*)(intptr_t handle, et::EValue** arguments, size_t count);
using Close = void (*)(intptr_t handle);

struct PythonBackend final : et::BackendInterface {
  Open open = nullptr;
  Run run = nullptr;
  Close close = nullptr;

  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(
      et::BackendInitContext& context, et::FreeableBuffer* payload, et::ArrayRef<et::CompileSpec>) const override {
    const intptr_t handle = open(payload->data(), payload->size(), context.get_named_data_map());
    if (!handle) return et::Error::DelegateInvalidCompatibility;
    return reinterpret_cast<et::DelegateHandle*>(handle);
  }

  et::Error execute(
      et::BackendExecutionContext&, et::DelegateHandle* handle, et::Span<et::EValue*> arguments) const override {
    const bool succeeded = run && run(reinterpret_cast<intptr_t>(handle), arguments.data(), arguments.size());
    return succeeded ? et::Error::Ok : et::Error::InvalidArgument;
  }

  void destroy(et::DelegateHandle* handle) const override {
    if (close) close(reinterpret_cast<intptr_t>(handle));
  }
};

PythonBackend backend;

}  // namespace

extern "C" {

struct ValueView {
  int32_t scalar_type;  // -1 for an integer
  int32_t rank;
  const int32_t* sizes;
  const uint8_t* dim_order;
  void* data;
  int64_t integer;
};

void set_callbacks(Open open, Run run, Close close) {
  backend.open = open;
  backend.run = run;
  backend.close = close;
}

bool has_backend(const char* id) { return et::get_backend_class(id) != nullptr; }

// `id` must outlive the process's use of ExecuTorch.
bool register_as(const char* id) { return et::register_backend({id, &backend}) == et::Error::Ok; }

// Calls `receive` with the bytes under `key`, if there are any.
void read_named_data(const et::NamedDataMap* named_data, const char* key, void (*receive)(const void*, size_t)) {
  if (!named_data) return;
  auto buffer = named_data->get_data(key);
  if (buffer.ok()) receive(buffer->data(), buffer->size());
}

void view_value(et::EValue* value, ValueView* view) {
  if (!value->isTensor()) {
    *view = {-1, 0, nullptr, nullptr, nullptr, value->isInt() ? value->toInt() : 0};
    return;
  }
  auto& tensor = value->toTensor();
  *view = {
      static_cast<int32_t>(tensor.scalar_type()), static_cast<int32_t>(tensor.dim()), tensor.sizes().data(),
      tensor.dim_order().data(), tensor.mutable_data_ptr(), 0};
}

bool resize_value(et::EValue* value, const int32_t* sizes, size_t rank) {
  return et::resize_tensor(value->toTensor(), et::ArrayRef<int32_t>(sizes, rank)) == et::Error::Ok;
}

void set_integer(et::EValue* value, int64_t integer) { *value = et::EValue(integer); }

}
