// For libFuzzer: all that the library does with a file before it needs a device. scripts/test-native gives it seeds.
// Checksums and zlib would stop nearly every change, so a payload and its plans are also taken bare.
#include "sha256.h"
#include "spirv.h"
#include "wiring.h"

namespace {

using namespace vkd;

Target roomy_target() {
  Target target;
  target.features = feature_names("storage8 storage16 float16 int64 float64 special_floats integer_dot");
  target.limits.fill(UINT64_MAX);
  target.family.name = "unknown";
  return target;
}

void try_plans(const Tables<Plan>& plans) {
  for (const auto& plan : plans) {
    int64_t number = 1;
    std::vector<Tensor> inputs;
    for (const auto& port : plan->inputs)
      inputs.push_back({dtype_named(port->dtype), bounds_of(port->shape, *plan).first, &number});
    std::string problem;
    if (const auto symbols = solve(*plan, inputs, &problem)) are_not_negative(plan->guard, *symbols);
    for (const auto& shader : plan->shaders) {
      Spirv code(shader->spirv);
      code.preserve_special_floats();
      code.workgroup_threads();
    }
  }
}

void try_method(const MethodSource& method) {
  for (const Step& step : method.steps) {
    if (!step.compute) continue;
    const Tensor &a = method.slots[step.arguments[0]].value, &b = method.slots[step.arguments[1]].value;
    if (a.owner && b.owner) step.compute(a, b);
  }
  const Wiring wiring(method, roomy_target());
}

void try_file(const Bytes& bytes) {
  const Data data = Data::of_memory(bytes.data(), bytes.size());
  if (data.has_at(4, "VKDP")) return try_plans(read_plans(bytes));
  if (data.has_at(4, "VKDB"))
    return try_plans(choose_plans(Data::of_bytes(with_checksum(bytes)), roomy_target()).plans);
  if (data.has_at(4, "FT")) return void(read_ptd(data));
  for (const MethodSource& method : read_pte(data, {}).methods) try_method(method);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    try_file({data, data + size});
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
