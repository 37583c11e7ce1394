// Makes the calls that its input lists, one on a line with tabs between the words, and prints the status of each.
//   open FILE [OPTION=VALUE ...]       run METHOD PREFIX [FILE.npy | @OUTPUT ...]       reset       close
//   misuse       threads COUNT FILE INPUT.npy
#include <algorithm>
#include <fstream>
#include <functional>
#include <future>
#include <iostream>
#include <map>
#include <sstream>

#include "npy.h"

namespace {

using Words = std::vector<std::string>;

std::vector<char> contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

struct Player {
  vkd_program* program = nullptr;
  std::vector<char> memory, weights;
  std::vector<vkd_tensor> outputs;

  ~Player() { close(); }

  vkd_status close() {
    vkd_close(program);
    program = nullptr;
    return VKD_OK;
  }

  vkd_status open(const Words& words) {
    close();
    std::map<std::string, const char*> given;
    for (const std::string& word : words) given[word.substr(0, word.find('='))] = &word[word.find('=') + 1];
    vkd_source data = {given["data"]};
    vkd_options options = {given["device"], given["cache"], given["exclude"], &data, data.path ? 1U : 0U};
    options.loop_seconds = given["loop_seconds"] ? std::stod(given["loop_seconds"]) : 0;
    if (!given["from_memory"]) return vkd_open(words[1].c_str(), &options, &program);
    weights = data.path ? contents(data.path) : std::vector<char>();
    data = {nullptr, weights.data(), weights.size()};
    memory = contents(words[1]);
    memory.insert(memory.begin(), 0);  // so that it is not aligned
    return vkd_open_memory(memory.data() + 1, memory.size() - 1, &options, &program);
  }

  vkd_status run(const Words& words) {
    const vkd_method* method = nullptr;
    if (const vkd_status status = vkd_find_method(program, words[1].c_str(), &method)) return status;
    std::vector<Array> arrays(words.size() - 3);
    std::vector<vkd_tensor> inputs;
    for (size_t n = 0; n < arrays.size(); ++n) {
      const std::string& word = words[3 + n];
      if (word[0] != '@') arrays[n] = read_npy(word, n < method->input_count ? method->inputs[n].dtype : VKD_NONE);
      inputs.push_back(word[0] == '@' ? outputs.at(std::stoul(word.substr(1))) : arrays[n].tensor());
    }
    outputs.resize(method->output_count);
    const vkd_status status =
        vkd_run(program, method->name, inputs.data(), inputs.size(), outputs.data(), outputs.size());
    if (status != VKD_OK || words[2].empty()) return status;
    std::vector<vkd_tensor> results = outputs;
    for (size_t n = 0; n < inputs.size(); ++n) {
      if (method->inputs[n].is_mutated) results.push_back(inputs[n]);
    }
    for (size_t n = 0; n < results.size(); ++n) write_npy(words[2] + std::to_string(n) + ".npy", results[n]);
    return status;
  }

  // For a program with one float32 input of [1, 2], and one output. Gives the first status that is not the right one.
  vkd_status misuse() const {
    float data[2] = {};
    vkd_program* other = nullptr;
    vkd_tensor input = {VKD_FLOAT32, 2, {1, 2}, data, sizeof data}, output = {};
    std::vector<vkd_status> statuses = {vkd_open(nullptr, nullptr, &other),
                                        vkd_open("model.pte", nullptr, nullptr),
                                        vkd_open_memory(nullptr, 9, nullptr, &other),
                                        vkd_reset(nullptr),
                                        vkd_target_json(nullptr, nullptr),
                                        vkd_find_method(program, nullptr, nullptr),
                                        vkd_run(nullptr, nullptr, &input, 1, &output, 1),
                                        vkd_run(program, nullptr, nullptr, 1, &output, 1),
                                        vkd_run(program, nullptr, &input, 1, nullptr, 1),
                                        vkd_run(program, nullptr, &input, 1, &output, 0)};
    for (const vkd_tensor& wrong : {vkd_tensor{VKD_FLOAT32, 2, {1, 2}, nullptr, sizeof data},
                                    {VKD_FLOAT32, 2, {1, 2}, data, sizeof(float)},
                                    {VKD_FLOAT32, 2, {-1, -2}, data, sizeof data},
                                    {VKD_FLOAT32, 2, {INT64_MAX, INT64_MAX}, data, SIZE_MAX},
                                    {VKD_FLOAT32, VKD_MAX_RANK + 1, {}, data, sizeof data},
                                    {static_cast<vkd_dtype>(99), 2, {1, 2}, data, 0}}) {
      statuses.push_back(vkd_run(program, nullptr, &wrong, 1, &output, 1));
    }
    for (const vkd_status status : statuses) {
      if (status != VKD_BAD_ARGUMENT) return status;
    }
    return VKD_BAD_ARGUMENT;
  }

  static vkd_status in_threads(const Words& words) {
    std::vector<std::future<bool>> threads(std::stoul(words[1]));
    for (size_t n = 0; n < threads.size(); ++n) {
      threads[n] = std::async(std::launch::async, [&, n] {
        Player player;
        return !player.open({"open", words[2]}) && !player.run({"run", "forward", "", words[3]}) &&
               !player.run({"run", "forward", words[3] + std::to_string(n), words[3]});
      });
    }
    return std::all_of(threads.begin(), threads.end(), [](auto& thread) { return thread.get(); }) ? VKD_OK : VKD_FAILED;
  }
};

}  // namespace

int main() {
  Player player;
  for (std::string line; std::getline(std::cin, line);) {
    Words words;
    std::istringstream stream(line);
    for (std::string word; std::getline(stream, word, '\t');) words.push_back(word);
    const std::map<std::string, std::function<vkd_status()>> commands = {
        {"open", [&] { return player.open(words); }},         {"run", [&] { return player.run(words); }},
        {"reset", [&] { return vkd_reset(player.program); }}, {"close", [&] { return player.close(); }},
        {"misuse", [&] { return player.misuse(); }},          {"threads", [&] { return Player::in_threads(words); }}};
    const vkd_status status = commands.at(words.at(0))();
    std::cout << status << "\t" << (status ? vkd_last_error() : vkd_plan_name(player.program)) << "\n" << std::flush;
  }
}
