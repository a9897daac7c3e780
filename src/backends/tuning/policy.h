// Who has the last word on a legal rewrite: `profit: always`, the tuning table, or the cost model.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>

#include "ir/module.h"

namespace graphopt {

struct TuningTable;

enum class Policy : uint8_t { kEstimate, kAlways, kNever };
inline constexpr std::array<std::string_view, 3> kPolicyNames = {"estimate", "always", "never"};

// A decision is named by ops and shapes, which every tracer agrees on, and not by nodes:
// "decompose_matmul: bmm(f32[512, 1, 8], f32[512, 8, 32])".
using Decisions = std::map<std::string, Policy>;

class Policies {
 public:
  struct Extent {
    size_t siblings, groups;
  };

  Policies(const Module& module, const TuningTable* table, bool ignores_cost)
      : module_(module), table_(table), ignores_cost_(ignores_cost) {}

  // On a rewrite at `node`, or on a chain of groups that starts there.
  Policy Judge(std::string_view pass, const Graph& graph, NodeId node, Extent chain = {});

  // Those that came up. They are named only if there is a table.
  const Decisions& decisions() const { return decisions_; }
  // Decisions came up, and the table has some, but only others.
  bool was_of_no_use() const;

 private:
  const Module& module_;
  const TuningTable* table_;
  bool ignores_cost_;
  Decisions decisions_;
};

}  // namespace graphopt
