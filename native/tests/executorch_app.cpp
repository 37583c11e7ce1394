// An ordinary ExecuTorch app, which names nothing of vkdelegate's but what it links.
//   executorch_app MODEL.pte [WEIGHTS.ptd] < lines of: INSTANCE METHOD PREFIX INPUT.npy ...
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <iostream>
#include <map>
#include <sstream>

#include "npy.h"

using executorch::extension::Module;
using executorch::runtime::EValue;

int main(int count, char** words) {
  std::map<std::string, std::unique_ptr<Module>> instances;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream stream(line);
    std::string instance, method, prefix;
    stream >> instance >> method >> prefix;
    std::unique_ptr<Module>& module = instances[instance];
    if (!module) module = std::make_unique<Module>(words[1], std::vector<std::string>(words + 2, words + count));

    std::vector<executorch::extension::TensorPtr> tensors;
    std::vector<EValue> inputs;
    for (std::string path; stream >> path;) {
      const Array array = read_npy(path, VKD_NONE);
      tensors.push_back(executorch::extension::make_tensor_ptr(
          {array.shape.begin(), array.shape.end()}, std::vector<uint8_t>(array.data.begin(), array.data.end()),
          static_cast<executorch::aten::ScalarType>(array.dtype)));
      inputs.emplace_back(*tensors.back());
    }
    const auto outputs = module->execute(method, inputs);
    std::cout << static_cast<int>(outputs.error()) << "\n";
    for (size_t n = 0; outputs.ok() && n < outputs->size(); ++n) {
      const auto& tensor = outputs->at(n).toTensor();
      vkd_tensor result = {static_cast<vkd_dtype>(tensor.scalar_type()),
                           tensor.sizes().size(),
                           {},
                           tensor.mutable_data_ptr(),
                           tensor.nbytes()};
      std::copy(tensor.sizes().begin(), tensor.sizes().end(), result.shape);
      write_npy(prefix + std::to_string(n) + ".npy", result);
    }
  }
}
