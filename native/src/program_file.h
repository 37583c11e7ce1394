// Reads an ExecuTorch program whose work is all this delegate's, as serialization/pte.py does.
#pragma once

#include <algorithm>
#include <map>

#include "numbers.h"

namespace vkd {

using NamedData = std::map<std::string, Data>;

// An entry of a method's table of values.
struct Slot {
  Tensor value;  // a tensor's shape is its upper bounds. Only a constant has data, and a number, from the example
  bool is_tensor = false;
  bool is_dynamic = false;
};

// A call of this delegate, or else of an operator on numbers.
struct Step {
  NumberOperator compute;  // empty for a call
  Data payload;
  std::vector<int32_t> arguments;  // the slots of the inputs, and then of the results
};

struct MethodSource {
  std::string name;
  std::vector<Slot> slots;
  std::vector<int32_t> inputs;
  std::vector<int32_t> outputs;
  std::vector<Step> steps;
  std::map<int32_t, int32_t> writes;  // from the slot of each input that it mutates to that of the new value

  bool returns(int32_t slot) const { return std::count(outputs.begin(), outputs.end(), slot) != 0; }
};

struct ProgramFile {
  std::vector<MethodSource> methods;
  NamedData named_data;
};

const Data& find_data(const NamedData& named_data, const std::string& key);
NamedData read_ptd(const Data& data);
ProgramFile read_pte(const Data& data, NamedData external);

}  // namespace vkd
