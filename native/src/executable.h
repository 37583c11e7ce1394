// One plan on one device: recorded once for each size, and replayed for each run.
#pragma once

#include "script.h"
#include "session.h"

namespace vkd {

// The memory that a plan needs only during a run, by its use. The plans of one call take turns, so they share it.
using Workspace = std::map<std::tuple<Placement, std::string, size_t>, Region>;

class Executable {
 public:
  Executable(const Plan& plan, Session& session, const FindWeight& find_weight, Workspace& workspace);

  // The outputs are the device's own memory, which the call's next run overwrites.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, Symbols symbols);

 private:
  std::vector<size_t> numbers_of(const char* role) const;
  Region place(Workspace& workspace, Placement placement, const std::vector<size_t>& numbers);
  void load(const FindWeight& find_weight);
  void place_outputs(Workspace& workspace);
  void create_images();
  Tensor view(const Port& port, const Symbols& symbols) const;
  Script& script_for(const Symbols& symbols);
  int32_t fault_code() const { return fault_.block ? fault_.words()[0] : 0; }
  void check_fault() const;

  const Plan& plan_;
  Session& session_;
  Device& device_;
  std::vector<Pipeline> pipelines_;
  std::vector<Region> regions_;        // what shaders see of each buffer
  std::map<size_t, Region> landings_;  // where the large outputs are copied for the host
  Region fault_, sizes_;
  std::optional<BoundDispatches> bound_;
  std::set<size_t> shaping_;  // the symbols that a recording depends on
  std::map<Symbols, std::unique_ptr<Script>> scripts_;
};

}  // namespace vkd
