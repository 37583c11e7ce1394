// ExecuTorch's operators on numbers, as in serialization/numbers.py. A number is a tensor of rank 0.
#pragma once

#include "tensor.h"

namespace vkd {

// An operator with one operand gets it twice.
using NumberOperator = std::function<Tensor(const Tensor& first, const Tensor& last)>;

// It is empty if there is none of that name.
NumberOperator find_number_operator(const std::string& name);

}  // namespace vkd
