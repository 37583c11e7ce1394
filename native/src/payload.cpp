// Picks among the stored plans of a payload, as runtime/plans.py does.
#define ZLIB_CONST
#include <zlib.h>

#include "plan.h"
#include "sha256.h"

// After tables.h, which sets how vectors are read.
#include "payload_generated.h"

namespace vkd {
namespace {

using Payload = vkdelegate::payload::PayloadT;
using StoredPlans = vkdelegate::payload::StoredPlansT;

constexpr uint32_t kPayloadVersion = 1;
constexpr size_t kMaxInflatedBytes = 256 << 20;
constexpr uInt kInflatedAtOnce = 64 << 10;

Bytes inflated(const Bytes& compressed) {
  z_stream stream{};
  stream.next_in = compressed.data();
  stream.avail_in = static_cast<uInt>(compressed.size());
  int result = inflateInit(&stream);
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, inflateEnd);
  Bytes plain;
  while (result == Z_OK && plain.size() < kMaxInflatedBytes) {
    plain.resize(stream.total_out + kInflatedAtOnce);
    stream.next_out = plain.data() + stream.total_out;
    stream.avail_out = kInflatedAtOnce;
    result = inflate(&stream, Z_NO_FLUSH);
  }
  if (result == Z_MEM_ERROR) throw std::bad_alloc();
  check_file(result == Z_STREAM_END, "a plan cannot be decompressed");
  return {plain.data(), plain.data() + stream.total_out};
}

Target needs_of(const Plan& plan) {
  const auto& stored = *plan.needs;
  Target needs;
  needs.features = feature_names(stored.features);
  needs.limits = {stored.max_invocations, stored.max_shared_bytes, stored.max_buffer_range,
                  stored.max_bindings,    stored.max_groups,       stored.max_image_extent};
  needs.subgroup_size = stored.subgroup_size;
  needs.matrix_shape = stored.matrix_shape;
  needs.family.rounds_half_to_even = stored.rounds_half_to_even;
  needs.family.register_tile_threads = stored.register_tile_threads;
  return needs;
}

// Higher for plans that were made for a more similar device, and that use more of this one.
auto merit(const StoredPlans& entry, const Target& needs, const Target& device) {
  const bool is_kin = entry.family == device.family.name;
  const bool is_alike = needs.family.register_tile_threads == device.family.register_tile_threads;
  return std::make_tuple(is_kin && entry.is_tuned, needs.has("cooperative_matrix"), is_kin, is_alike,
                         needs.features.size(), needs.limits);
}

void add_shared_shaders(const Payload& payload, const StoredPlans& entry, const Tables<Plan>& plans) {
  if (entry.shaders.empty()) return;
  int64_t next = 0;
  for (const auto& plan : plans) {
    for (const auto& shader : plan->shaders) {
      shader->spirv = inflated(item_at(payload.shaders, item_at(entry.shaders, next++))->spirv);
    }
  }
}

}  // namespace

ChosenPlans choose_plans(const Data& stored, const Target& device) {
  const auto payload = unpack<Payload>(without_checksum(stored.bytes(), "a graph"), "VKDB");
  check_version("payload", payload.version, kPayloadVersion);

  const StoredPlans* best = nullptr;
  Tables<Plan> best_plans;
  std::vector<std::string> reasons;
  for (const auto& entry : payload.stored) {
    Tables<Plan> plans = read_plans(inflated(entry->plans));
    std::set<std::string> missing;
    for (const auto& plan : plans) missing.merge(device.lacks(needs_of(*plan)));
    if (!missing.empty()) {
      reasons.push_back(text({"'", entry->target, "' needs ", join(missing, " and ")}));
    } else if (!best ||
               merit(*entry, needs_of(*plans.back()), device) > merit(*best, needs_of(*best_plans.back()), device)) {
      best = entry.get();
      best_plans = std::move(plans);
    }
  }
  if (!best) {
    fail(VKD_NO_PLAN,
         {"no stored plan fits this device (", reasons.empty() ? "the file has none" : join(reasons, "; "),
          "). Add one with `vkdelegate pack --target FILE`, and FILE from `vkdelegate-run --target-json`"});
  }
  add_shared_shaders(payload, *best, best_plans);
  return {best->target, std::move(best_plans), payload.arity};
}

}  // namespace vkd
