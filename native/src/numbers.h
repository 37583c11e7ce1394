// ExecuTorch's operators on numbers, as in serialization/numbers.py. A number is a tensor of rank 0.
#pragma once

#include "tensor.h"

namespace vkd {

bool is_number_operator(const std::string& name);
Tensor compute_number(const std::string& name, const std::vector<Tensor>& operands);

}  // namespace vkd
