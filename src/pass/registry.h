// Which passes, pipelines and global options exist. They share one namespace.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "pass/pass.h"

namespace graphopt {

struct Pipeline {
  std::string name;
  std::string summary;
  std::vector<std::string> steps;  // Passes, or pipelines added earlier.
  bool repeats = false;            // Until nothing changes, or `max_rounds` is spent.
  bool takes_plugins = true;       // Whether a plugin's pass goes beside its neighbour here too.
};

struct Registry {
  std::deque<Pass> passes;
  std::deque<Pipeline> pipelines;

  // Null if the name is a pipeline's. Throws Invalid if it is neither.
  const Pass* FindPass(std::string_view name) const;
  // These throw Invalid for a name that is taken, or that refers to nothing.
  void Add(Pass pass);
  void Add(Pipeline pipeline);
};

const std::vector<Option>& GlobalOptions();

}  // namespace graphopt
