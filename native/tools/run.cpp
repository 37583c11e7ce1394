// vkdelegate-run: runs a .pte on .npy files, through the C interface alone.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <map>
#include <memory>

#include "npy.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr char kUsage[] = R"(usage: vkdelegate-run MODEL.pte [INPUT.npy ...] [-o FOLDER] [OPTION ...]
       vkdelegate-run --target-json

  -o, --output FOLDER  Write output_0.npy and so on there, and input_N.npy for an input that the model mutates
  --method NAME        The method to run; by default forward
  --repeat COUNT       Then time so many more runs
  --list               Print the methods and their signatures, and run none
  --data FILE.ptd      A file with the model's weights; may be repeated
  --device DEVICE      A device's number, or part of its name
  --cache FOLDER       Keep compiled pipelines there
  --exclude FEATURES   Do without these, such as float16,subgroups
  --target-json        Print this device's description, for `vkdelegate pack --target`
)";

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Arguments {
  std::vector<std::string> files;  // the model, and then its inputs
  std::vector<vkd_source> data;
  std::map<std::string, const char*> values = {{"--output", nullptr}, {"--method", nullptr}, {"--repeat", nullptr},
                                               {"--device", nullptr}, {"--cache", nullptr},  {"--exclude", nullptr}};
  std::map<std::string, bool> flags = {{"--list", false}, {"--target-json", false}, {"--help", false}};

  Arguments(int count, char** words) {
    for (int n = 1; n < count; ++n) {
      const std::string word = words[n];
      const std::string name = word == "-o" ? "--output" : word == "-h" ? "--help" : word.substr(0, word.find('='));
      if (word[0] != '-') {
        files.push_back(word);
      } else if (flags.count(name)) {
        flags[name] = true;
      } else if (values.count(name) || name == "--data") {
        const bool is_joined = word.size() > name.size();
        if (!is_joined && n + 1 == count) throw UsageError(word + " needs a value");
        const char* value = is_joined ? words[n] + name.size() + 1 : words[++n];
        name == "--data" ? data.push_back({value}) : void(values[name] = value);
      } else {
        throw UsageError("there is no option " + word);
      }
    }
  }

  vkd_options options() const {
    return {values.at("--device"), values.at("--cache"), values.at("--exclude"), data.data(), data.size()};
  }

  long repeats() const {
    const char* given = values.at("--repeat");
    char* end = nullptr;
    const long count = given ? std::strtol(given, &end, 10) : 0;
    if (given && (*end || count < 1)) throw UsageError("--repeat needs a whole number above 0");
    return count;
  }
};

void check(vkd_status status) {
  if (status != VKD_OK) throw std::runtime_error(vkd_last_error());
}

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void print_parameters(const vkd_parameter* parameters, size_t count) {
  for (const vkd_parameter* item = parameters; item != parameters + count; ++item) {
    std::cout << "  " << item->name << ": " << vkd_dtype_name(item->dtype) << "[";
    for (size_t axis = 0; axis < item->rank; ++axis) {
      std::cout << (axis ? ", " : "") << item->min_shape[axis];
      if (item->min_shape[axis] != item->max_shape[axis]) std::cout << ".." << item->max_shape[axis];
    }
    std::cout << (item->is_mutated ? "], mutated\n" : "]\n");
  }
}

void list_methods(const vkd_program* program) {
  for (size_t n = 0; const vkd_method* method = vkd_method_at(program, n); ++n) {
    std::cout << method->name << "\n";
    print_parameters(method->inputs, method->input_count);
    print_parameters(method->outputs, method->output_count);
  }
}

void run_method(vkd_program* program, const Arguments& arguments) {
  const vkd_method* method = nullptr;
  check(vkd_find_method(program, arguments.values.at("--method"), &method));
  std::vector<Array> arrays(arguments.files.size() - 1);
  std::vector<vkd_tensor> inputs, outputs(method->output_count);
  for (size_t n = 0; n < arrays.size(); ++n) {
    arrays[n] = read_npy(arguments.files[n + 1], n < method->input_count ? method->inputs[n].dtype : VKD_NONE);
    inputs.push_back(arrays[n].tensor());
  }
  const auto timed_run = [&] {
    const auto start = Clock::now();
    check(vkd_run(program, method->name, inputs.data(), inputs.size(), outputs.data(), outputs.size()));
    return milliseconds_since(start);
  };
  std::cout << "The first run took " + std::to_string(timed_run()) + " ms\n";

  if (const char* folder = arguments.values.at("--output")) {
    std::filesystem::create_directories(std::filesystem::u8path(folder));
    const auto write = [&](const char* kind, size_t n, const vkd_tensor& tensor) {
      if (tensor.dtype != VKD_NONE) write_npy(std::string(folder) + "/" + kind + std::to_string(n) + ".npy", tensor);
    };
    for (size_t n = 0; n < outputs.size(); ++n) write("output_", n, outputs[n]);
    for (size_t n = 0; n < inputs.size(); ++n) {
      if (method->inputs[n].is_mutated) write("input_", n, inputs[n]);
    }
  }

  std::vector<double> times(arguments.repeats());
  if (times.empty()) return;
  std::generate(times.begin(), times.end(), timed_run);
  std::sort(times.begin(), times.end());
  std::cout << times.size() << " more runs: median " << times[times.size() / 2] << " ms, least " << times[0] << " ms\n";
}

void run(const Arguments& arguments) {
  const vkd_options options = arguments.options();
  arguments.repeats();
  if (arguments.flags.at("--help")) {
    std::cout << kUsage;
    return;
  }
  if (arguments.flags.at("--target-json")) {
    const char* json = nullptr;
    check(vkd_target_json(&options, &json));
    std::cout << json << "\n";
    return;
  }
  if (arguments.files.empty()) throw UsageError("name a .pte file");
  const auto start = Clock::now();
  vkd_program* opened = nullptr;
  check(vkd_open(arguments.files[0].c_str(), &options, &opened));
  const std::unique_ptr<vkd_program, void (*)(vkd_program*)> program(opened, vkd_close);
  std::cout << "Loaded the plan for " << vkd_plan_name(opened) << " on " << vkd_device_name(opened) << " in "
            << milliseconds_since(start) << " ms\n";
  arguments.flags.at("--list") ? list_methods(opened) : run_method(opened, arguments);
}

int run_and_report(int count, char** words) {
  try {
    run(Arguments(count, words));
    return 0;
  } catch (const UsageError& error) {
    std::cerr << "error: " << error.what() << "\n" << kUsage;
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}

}  // namespace

#ifdef _WIN32
// Narrow arguments would not be UTF-8.
int wmain(int count, wchar_t** wide) {
  std::vector<std::string> words(count);
  std::vector<char*> pointers(count);
  for (int n = 0; n < count; ++n) pointers[n] = (words[n] = std::filesystem::path(wide[n]).u8string()).data();
  return run_and_report(count, pointers.data());
}
#else
int main(int count, char** words) { return run_and_report(count, words); }
#endif
