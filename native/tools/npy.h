// NumPy's .npy files. Failures are exceptions.
#pragma once

#include <string>
#include <vector>

#include "vkdelegate.h"

struct Array {
  vkd_dtype dtype = VKD_NONE;
  std::vector<int64_t> shape;
  std::vector<char> data;

  vkd_tensor tensor();
};

// The format has no bfloat16. So float32 is rounded to it if that is `wanted`, and it is written as float32.
Array read_npy(const std::string& path, vkd_dtype wanted);
void write_npy(const std::string& path, const vkd_tensor& tensor);
