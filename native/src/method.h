// A method whose every instruction is a call of this delegate, or an operator on numbers.
#pragma once

#include "partition.h"
#include "wiring.h"

namespace vkd {

class Method {
 public:
  Method(const MethodSource& source, Session& session, const FindWeight& find_weight);

  const vkd_method& signature() const { return signature_; }
  const Partition* first_call() const;

  // The outputs last until the next run.
  const std::vector<Tensor>& run(const std::vector<Tensor>& inputs);

 private:
  void check_input(size_t number, const Tensor& input) const;

  const MethodSource& source_;
  const std::vector<std::unique_ptr<Partition>> partitions_;  // by step; null for an operator on numbers
  const Wiring wiring_;
  const vkd_method signature_;
  std::vector<Tensor> outputs_;
};

}  // namespace vkd
