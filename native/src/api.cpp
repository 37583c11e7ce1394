// The C interface.
#include "method.h"
#include "status.h"

using namespace vkd;

struct vkd_program {
  vkd_program(ProgramFile read, const vkd_options& options) : file(std::move(read)), session(options) {
    const FindWeight find_weight = [this](const std::string& key) { return find_data(file.named_data, key); };
    for (const MethodSource& source : file.methods) methods.emplace_back(source, session, find_weight);
  }

  size_t number_of(const char* wanted) const {
    const std::string name = wanted ? wanted : "forward";
    std::vector<std::string> names;
    for (const MethodSource& method : file.methods) {
      if (name == method.name) return names.size();
      names.push_back(method.name);
    }
    fail(VKD_BAD_ARGUMENT, {"the program has no method '", name, "'. It has: ", join(names, ", ")});
  }

  const ProgramFile file;
  Session session;
  std::deque<Method> methods;
};

namespace {

thread_local Text last_error, target_json;

template <typename Action>
vkd_status guarded(const Action& action) {
  return status_of(action, last_error);
}

void require(const void* pointer, const char* name) {
  if (!pointer) fail(VKD_BAD_ARGUMENT, {name, " must not be null"});
}

Data data_of(const vkd_source& source) {
  if (source.path) return Data::of_file(std::filesystem::u8path(source.path));
  require(source.bytes, "the path or the bytes of a file");
  return Data::of_memory(source.bytes, source.size);
}

NamedData external_data(const vkd_source& program, const vkd_options& options) {
  NamedData named;
  if (options.data_count) require(options.data, "options.data");
  for (size_t n = 0; n < options.data_count; ++n) named.merge(read_ptd(data_of(options.data[n])));
  if (options.data_count || !program.path) return named;
  const auto beside = std::filesystem::u8path(program.path).replace_extension(".ptd");
  std::error_code ignored;
  return std::filesystem::is_regular_file(beside, ignored) ? read_ptd(Data::of_file(beside)) : named;
}

vkd_status open_source(const vkd_source& source, const vkd_options* given, vkd_program** program) {
  return guarded([&] {
    require(program, "the place for the program");
    *program = nullptr;
    const vkd_options options = given ? *given : vkd_options{};
    *program = new vkd_program(read_pte(data_of(source), external_data(source, options)), options);
  });
}

Tensor from_c(const vkd_tensor& given, const char* name) {
  if (given.rank > VKD_MAX_RANK)
    fail(VKD_BAD_ARGUMENT, {"input '", name, "' has rank ", given.rank, ", and the limit is ", VKD_MAX_RANK});
  Tensor tensor{given.dtype, {given.shape, given.shape + given.rank}, given.data};
  if (tensor.bytes() > PTRDIFF_MAX || tensor.bytes() != given.bytes || (given.bytes && !given.data)) {
    fail(VKD_BAD_ARGUMENT, {"input '", name, "' is ", describe(tensor), ", but has ", given.data ? given.bytes : 0,
                            " bytes. Set its `data` and `bytes` to match its shape"});
  }
  return tensor;
}

vkd_tensor to_c(const Tensor& tensor) {
  vkd_tensor result{tensor.dtype, tensor.shape.size(), {}, tensor.data, static_cast<size_t>(tensor.bytes())};
  std::copy(tensor.shape.begin(), tensor.shape.end(), result.shape);
  return result;
}

void check_count(const vkd_method& method, const char* what, size_t expected, size_t count, const void* items) {
  if (count != expected) fail(VKD_BAD_ARGUMENT, {"'", method.name, "' has ", expected, " ", what, ", but got ", count});
  if (count) require(items, what);
}

// PyTorch would let the other input see the change.
void check_apart(const vkd_method& method, const vkd_tensor* inputs, size_t mutated) {
  const auto start = [&](size_t n) { return reinterpret_cast<uintptr_t>(inputs[n].data); };
  const auto end = [&](size_t n) { return start(n) + inputs[n].bytes; };
  for (size_t n = 0; n < method.input_count; ++n) {
    if (n == mutated || std::max(start(n), start(mutated)) >= std::min(end(n), end(mutated))) continue;
    fail(VKD_BAD_ARGUMENT, {"the model mutates '", method.inputs[mutated].name, "', which shares memory with '",
                            method.inputs[n].name, "'. Pass a copy"});
  }
}

}  // namespace

vkd_status vkd_open(const char* path, const vkd_options* options, vkd_program** program) {
  return open_source({path, nullptr, 0}, options, program);
}

vkd_status vkd_open_memory(const void* bytes, size_t size, const vkd_options* options, vkd_program** program) {
  return open_source({nullptr, bytes, size}, options, program);
}

void vkd_close(vkd_program* program) { delete program; }

size_t vkd_method_count(const vkd_program* program) { return program ? program->methods.size() : 0; }

const vkd_method* vkd_method_at(const vkd_program* program, size_t index) {
  return index < vkd_method_count(program) ? &program->methods[index].wiring.signature : nullptr;
}

vkd_status vkd_find_method(const vkd_program* program, const char* name, const vkd_method** method) {
  return guarded([&] {
    require(program, "the program");
    require(method, "the place for the method");
    *method = vkd_method_at(program, program->number_of(name));
  });
}

const char* vkd_device_name(const vkd_program* program) { return program ? program->session.device->name() : ""; }

const char* vkd_plan_name(const vkd_program* program) {
  for (size_t n = 0; n < vkd_method_count(program); ++n) {
    const auto& calls = program->methods[n].wiring.calls;
    if (!calls.empty()) return calls.begin()->second.target.c_str();
  }
  return "";
}

vkd_status vkd_run(vkd_program* program, const char* name, const vkd_tensor* inputs, size_t input_count,
                   vkd_tensor* outputs, size_t output_count) {
  return guarded([&] {
    require(program, "the program");
    Method& method = program->methods[program->number_of(name)];
    const vkd_method& signature = method.wiring.signature;
    check_count(signature, "input(s)", signature.input_count, input_count, inputs);
    check_count(signature, "output(s)", signature.output_count, output_count, outputs);
    std::vector<Tensor> given(input_count);
    for (size_t n = 0; n < input_count; ++n) {
      given[n] = from_c(inputs[n], signature.inputs[n].name);
      if (signature.inputs[n].is_mutated) check_apart(signature, inputs, n);
    }
    program->session.change_whole_or_spoil([&] {
      const std::vector<Tensor>& results = method.run(given);
      std::transform(results.begin(), results.end(), outputs, to_c);
    });
  });
}

vkd_status vkd_reset(vkd_program* program) {
  return guarded([&] {
    require(program, "the program");
    program->session.reset();
  });
}

vkd_status vkd_target_json(const vkd_options* options, const char** json) {
  return guarded([&] {
    require(json, "the place for the text");
    const Session session(options ? *options : vkd_options{});
    const std::string described = session.target.json(session.device->name());
    std::snprintf(target_json.data(), target_json.size(), "%s", described.c_str());
    *json = target_json.data();
  });
}

const char* vkd_last_error(void) { return last_error.data(); }
const char* vkd_dtype_name(vkd_dtype dtype) { return dtype_name(dtype); }
size_t vkd_dtype_size(vkd_dtype dtype) { return dtype_size(dtype); }
