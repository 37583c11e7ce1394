#include "target.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>

#include "error.h"

namespace vkd {
namespace {

// Those that meet every field that is set.
struct Drivers {
  uint32_t vendor;
  uint32_t driver;
  bool is_software;
  uint32_t smallest_subgroup_from;
  uint32_t version_below;
  bool lacks_fast_mixed_dot;

  bool include(const Identity& one) const {
    return (!vendor || vendor == one.vendor) && (!driver || driver == one.driver) &&
           (!is_software || one.is_software) && one.smallest_subgroup >= smallest_subgroup_from &&
           (!version_below || one.driver_version < version_below) && !(lacks_fast_mixed_dot && one.has_fast_mixed_dot);
  }
};

template <typename Verdict>
struct Rule {
  Drivers drivers;
  Verdict verdict;
};

#include "gpu_tables.inc"

std::string quoted(std::string words) {
  for (char& letter : words) {
    if (letter == '"' || letter == '\\' || static_cast<uint8_t>(letter) < ' ') letter = ' ';
  }
  return '"' + words + '"';
}

}  // namespace

GpuFamily Identity::family() const {
  const auto applies = [&](const auto& rule) { return rule.drivers.include(*this); };
  GpuFamily family = std::find_if(std::begin(kFamilyRules), std::end(kFamilyRules), applies)->verdict;
  if (is_discrete) {
    family.compute_units = kDiscreteComputeUnits;
    family.work_per_submission = kDiscreteWorkPerSubmission;
  }
  return family;
}

std::set<std::string> Identity::false_claims() const {
  std::set<std::string> features;
  for (const auto& rule : kFalseClaims) {
    if (rule.drivers.include(*this)) features.insert(rule.verdict);
  }
  return features;
}

Target Target::without(const std::set<std::string>& excluded) const {
  Target rest = *this;
  for (const std::string& feature : excluded) {
    if (!std::count(std::begin(kFeatures), std::end(kFeatures), feature)) {
      fail(VKD_BAD_ARGUMENT, {"cannot exclude '", feature, "'. The features are: ", join(kFeatures, ", ")});
    }
    rest.features.erase(feature);
  }
  if (!rest.has("subgroups") || !rest.has("float16")) rest.features.erase("cooperative_matrix");
  if (!rest.has("subgroups")) rest.subgroup_size = 1;
  if (!rest.has("cooperative_matrix")) rest.matrix_shape.clear();
  return rest;
}

std::set<std::string> Target::lacks(const Target& needs) const {
  std::set<std::string> missing;
  for (const std::string& feature : needs.features) {
    if (!features.count(feature)) missing.insert(feature);
  }
  for (size_t n = 0; n < limits.size(); ++n) {
    if (needs.limits[n] > limits[n]) missing.insert(text({kLimits[n], " of ", needs.limits[n]}));
  }
  if (needs.has("subgroups") && needs.subgroup_size != subgroup_size) {
    missing.insert(text({"subgroups of ", needs.subgroup_size, " threads"}));
  }
  if (needs.has("cooperative_matrix") && needs.matrix_shape != matrix_shape) {
    missing.insert("matrices of shape [" + join(needs.matrix_shape, ", ") + "]");
  }
  if (needs.family.rounds_half_to_even && !family.rounds_half_to_even) {
    missing.insert("conversions to half that round to even");
  }
  return missing;
}

std::string Target::json(const std::string& device_name) const {
  std::vector<std::string> offered, fields;
  const auto add = [&](const char* name, const Phrase& value) { fields.push_back(text({quoted(name), ": ", value})); };
  for (const char* feature : kFeatures) {
    if (has(feature)) offered.push_back(quoted(feature));
  }
  add("version", kTargetVersion);
  add("features", "[" + join(offered, ", ") + "]");
  for (size_t n = 0; n < limits.size(); ++n) add(kLimits[n], limits[n]);
  add("subgroup_size", subgroup_size);
  add("matrix_shape", "[" + join(matrix_shape, ", ") + "]");
  add("rounds_half_to_even", family.rounds_half_to_even ? "true" : "false");
  add("compute_units", family.compute_units);
  add("register_tile_threads", family.register_tile_threads);
  add("family", quoted(family.name));
  add("fast_dot", quoted(fast_dot));
  add("max_allocation", max_allocation);
  return text(
      {"{\n  \"device\": ", quoted(device_name), ",\n  \"target\": {\n    ", join(fields, ",\n    "), "\n  }\n}"});
}

std::set<std::string> feature_names(std::string list) {
  std::replace(list.begin(), list.end(), ',', ' ');
  std::istringstream words(list);
  return {std::istream_iterator<std::string>(words), {}};
}

}  // namespace vkd
