#include "session.h"

#include "parallel.h"
#include "recording.h"
#include "sha256.h"

namespace vkd {
namespace {

constexpr size_t kUploadThreads = 8, kDigestLength = 64;
constexpr double kDefaultLoopSeconds = 600;
constexpr uint64_t kChunkBytes = 2 << 20, kMostPadding = 16;

// Brings data to the device a chunk at a time, and checks it on the way.
class Uploader {
 public:
  explicit Uploader(Device& device) : device_(device) {}

  // Gives whether it was all zeros.
  bool upload(const std::string& key, const Data& data, const Region& target) {
    check_file(data.size() <= target.size && target.size - data.size() <= kMostPadding, "a weight has the wrong size");
    Sha256 hash;
    bool is_zero = true;
    for (uint64_t done = 0; done < data.size(); done += chunk_.size()) {
      chunk_.resize(std::min(kChunkBytes, data.size() - done));
      data.part(done, chunk_.size()).read(chunk_.data());
      hash.add(chunk_.data(), chunk_.size());
      is_zero = is_zero && std::all_of(chunk_.begin(), chunk_.end(), std::logical_not());
      send(target.part(done, chunk_.size()));
    }
    if (key.size() == kDigestLength && hex(hash.finish()) != key)
      damaged("the checksum of weight " + key + " is wrong");
    return is_zero;
  }

 private:
  void send(const Region& target) {
    if (!target.host() && !staging_.host()) allocate(device_, {&staging_}, Placement::kHost);
    std::memcpy(target.host() ? target.host() : staging_.host(), chunk_.data(), chunk_.size());
    if (target.host()) return;
    Recording recording(device_);
    recording.copy(staging_.part(0, target.size), target);
    recording.run();
  }

  Device& device_;
  Bytes chunk_;
  Region staging_{kChunkBytes};
};

}  // namespace

Session::Session(const vkd_options& options)
    : device(Device::open(or_empty(options.device))),
      target(device->target.without(feature_names(or_empty(options.excluded_features)))),
      cache_folder(or_empty(options.cache_folder)),
      loop_seconds(options.loop_seconds > 0 ? options.loop_seconds : kDefaultLoopSeconds) {}

void Session::load(const Plan& plan, std::vector<size_t> numbers, std::vector<Region>& regions,
                   const FindWeight& find_weight) {
  std::vector<Region*> wanting(numbers.size());
  for (size_t n = 0; n < numbers.size(); ++n) wanting[n] = &regions[numbers[n]];
  allocate(*device, wanting, device->is_unified() ? Placement::kHostWrites : Placement::kDevice);

  const auto is_packed = [&](size_t number) { return plan.buffers[number]->role == "packed"; };
  numbers.erase(std::remove_if(numbers.begin(), numbers.end(), is_packed), numbers.end());
  // The largest goes first, since its check takes longest.
  std::sort(numbers.begin(), numbers.end(), [&](size_t a, size_t b) { return regions[a].size > regions[b].size; });
  std::vector<Uploader> uploaders(kUploadThreads, Uploader(*device));
  std::mutex mutex;
  in_parallel(numbers.size(), kUploadThreads, [&](size_t n, size_t thread) {
    const Buffer& buffer = *plan.buffers[numbers[n]];
    std::unique_lock lock(mutex);
    const Data data = find_weight(buffer.key);
    lock.unlock();
    const bool is_zero = uploaders[thread].upload(buffer.key, data, regions[numbers[n]]);
    lock.lock();
    if (buffer.role == "state") starts_[buffer.key] = is_zero ? Data() : data;
  });
}

void Session::change_whole_or_spoil(const std::function<void()>& run) {
  device->check_not_lost();
  if (is_spoiled_) {
    fail(VKD_BAD_ARGUMENT,
         {"an earlier run failed after it had changed the model's state. Reset it, or load it again"});
  }
  const uint64_t before = state_version;
  try {
    run();
  } catch (...) {
    is_spoiled_ = state_version != before;
    throw;
  }
}

void Session::reset() {
  is_spoiled_ = true;
  Recording clearing(*device);
  Uploader uploader(*device);
  for (const auto& [name, region] : regions_) {
    const auto& [role, size, key, state_name] = name;
    if (role != "state" || !region.block) continue;
    if (starts_.at(key).size()) {
      uploader.upload(key, starts_.at(key), region);
    } else {
      clearing.clear(region);
    }
  }
  clearing.run();
  is_spoiled_ = false;
}

}  // namespace vkd
