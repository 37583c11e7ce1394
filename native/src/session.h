// What the delegate calls of one program share: a device, weights and state.
#pragma once

#include <map>

#include "plan.h"
#include "regions.h"

namespace vkd {

using FindWeight = std::function<Data(const std::string& key)>;

inline std::string or_empty(const char* option) { return option ? option : ""; }

class Session {
 public:
  explicit Session(const vkd_options& options);

  // The region of a weight, packed weight or state that an earlier plan has loaded, or null.
  const Region* find(const Buffer& buffer) const;
  // New regions, which are filled if the file has their data.
  std::vector<Region> load(const std::vector<const Buffer*>& buffers, const FindWeight& find_weight);
  // Offers a region to later plans, once it holds all that it should.
  void keep(const Buffer& buffer, const Region& region);

  // Around a run. One that fails after a change has left state that no sequence of whole runs gives.
  void change_whole_or_spoil(const std::function<void()>& run);
  void reset();

  const std::shared_ptr<Device> device;
  const Target target;
  const std::string cache_folder;
  const double loop_seconds;
  uint64_t state_version = 0;  // rises whenever the state may have changed

 private:
  using Name = std::tuple<std::string, uint64_t, std::string, std::string>;
  static Name name_of(const Buffer& buffer) { return {buffer.role, buffer.size, buffer.key, buffer.name}; }

  std::map<Name, Region> regions_;
  std::map<std::string, Data> starts_;  // of states, by their keys. One that is all zeros is empty
  bool is_spoiled_ = false;
};

}  // namespace vkd
