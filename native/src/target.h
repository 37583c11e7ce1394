// What a device offers, or a plan needs, as in serialization/target.py and gpu_families.py.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace vkd {

struct GpuFamily {
  const char* name;
  uint32_t subgroup_size;
  uint32_t register_tile_threads;
  uint32_t compute_units;
  double work_per_submission;
  bool rounds_half_to_even;
  bool prefers_compute_queue;
};

// What tells one driver's GPUs from another's.
struct Identity {
  uint32_t vendor;
  uint32_t driver;
  uint32_t driver_version;
  bool is_software;
  bool is_discrete;
  uint32_t smallest_subgroup;
  bool has_fast_mixed_dot;

  GpuFamily family() const;
  std::set<std::string> false_claims() const;  // features that the driver offers and does not have
};

enum Limit { kInvocations, kSharedBytes, kBufferRange, kBindings, kGroups, kImageExtent, kLimitCount };
using Limits = std::array<uint64_t, kLimitCount>;

struct Target {
  std::set<std::string> features;
  Limits limits{};
  uint32_t subgroup_size = 1;
  std::vector<uint32_t> matrix_shape;
  GpuFamily family{};
  const char* fast_dot = "signed";
  uint64_t max_allocation = 0;

  bool has(const char* feature) const { return features.count(feature) != 0; }
  Target without(const std::set<std::string>& excluded) const;
  std::set<std::string> lacks(const Target& needs) const;  // in words
  std::string json(const std::string& device_name) const;
};

// Those in a list with spaces or commas between them.
std::set<std::string> feature_names(std::string list);

}  // namespace vkd
