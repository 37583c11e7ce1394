// Dynamic sizes: the stack programs that compute them, and the equations that a run's inputs give for their symbols.
#pragma once

#include <optional>
#include <set>

#include "plan.h"
#include "tensor.h"

namespace vkd {

using Sizes = std::vector<int64_t>;    // a program: pairs of an opcode and an operand
using Symbols = std::vector<int64_t>;  // the value of each of a plan's symbols

int64_t floor_divide(int64_t dividend, int64_t divisor);

Shape evaluate(const Sizes& sizes, const Symbols& symbols);
bool are_not_negative(const Sizes& margins, const Symbols& symbols);
std::set<size_t> symbols_in(const Sizes& sizes);
Symbols upper_bounds(const Plan& plan);

// The least and the most of each size.
std::pair<Shape, Shape> bounds_of(const Sizes& sizes, const Plan& plan);

// The symbols at which a plan takes these inputs. If there are none, `problem` says why.
std::optional<Symbols> solve(const Plan& plan, const std::vector<Tensor>& inputs, std::string* problem = nullptr);

}  // namespace vkd
