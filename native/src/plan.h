// The plans of a delegate call, as docs/plans.md specifies them.
#pragma once

#include "tables.h"
#include "target.h"

// After tables.h, which sets how vectors are read.
#include "plan_generated.h"

namespace vkd {

using Buffer = vkdelegate::plan::BufferT;
using Dispatch = vkdelegate::plan::DispatchT;
using Plan = vkdelegate::plan::PlanT;
using Port = vkdelegate::plan::PortT;
using Shader = vkdelegate::plan::ShaderT;

constexpr uint64_t kBindingAlignment = 256;

struct Range {
  uint64_t buffer;
  uint64_t offset;
  uint64_t size;
};
std::vector<Range> ranges_of(const Dispatch& dispatch);

// How many numbers a dispatch may push: its first workgroup's, the symbols, and the steps of its loops.
size_t pushed_count(const Plan& plan);

// Each index in them is in range, and each program of sizes is well formed.
Tables<Plan> read_plans(const Bytes& bytes);

struct ChosenPlans {
  std::string target;
  Tables<Plan> plans;           // the first that fits a run serves it
  std::vector<uint32_t> arity;  // how many inputs and outputs the call's method has, if that is known
};

// Of those in a stored payload, the best for the device.
ChosenPlans choose_plans(const Data& stored, const Target& device);

}  // namespace vkd
