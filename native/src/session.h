// What the delegate calls of one program share: a device, weights and state.
#pragma once

#include "regions.h"

namespace vkd {

using FindWeight = std::function<Data(const std::string& key)>;

inline std::string or_empty(const char* option) { return option ? option : ""; }

class Session {
 public:
  explicit Session(const vkd_options& options);

  // Where plans share a weight, a packed weight or a state. It has no block until one has loaded all of it.
  Region& shared(const Buffer& buffer) { return regions_[{buffer.role, buffer.size, buffer.key, buffer.name}]; }
  // Allocates the regions of these of the plan's buffers, and fills those whose data the file has.
  void load(const Plan& plan, std::vector<size_t> numbers, std::vector<Region>& regions, const FindWeight& find_weight);

  // Around a run. One that fails after a change has left state that no sequence of whole runs gives.
  void change_whole_or_spoil(const std::function<void()>& run);
  void reset();

  const std::shared_ptr<Device> device;
  const Target target;
  const std::string cache_folder;
  const double loop_seconds;
  uint64_t state_version = 0;  // rises whenever the state may have changed

 private:
  std::map<std::tuple<std::string, uint64_t, std::string, std::string>, Region> regions_;
  std::map<std::string, Data> starts_;  // of states, by their keys. One that is all zeros is empty
  bool is_spoiled_ = false;
};

}  // namespace vkd
