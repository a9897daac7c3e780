// Which passes, pipelines and global options exist. They share one namespace.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "rewrite/pass.h"

namespace graphopt {

struct Pipeline {
  std::string name;
  std::string summary;
  std::vector<std::string> steps;  // Passes, or pipelines added earlier.
  bool repeats = false;            // Until nothing changes, or `max_rounds` is spent.
  bool is_rerun = false;           // It skips users' passes, and those that run once.
};

struct Registry {
  std::deque<Pass> passes;
  std::deque<Pipeline> pipelines;

  // Null if the name is a pipeline's. Throws Invalid if it is neither.
  const Pass* FindPass(std::string_view name) const;
  // These throw Invalid for a name that is taken, or that refers to nothing.
  void Add(Pass pass);
  void Add(Pipeline pipeline);

  // Each code once.
  std::vector<Reason> AllReasons() const;
};

const std::vector<Option>& GlobalOptions();

}  // namespace graphopt
