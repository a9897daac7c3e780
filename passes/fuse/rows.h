// Finds the calls whose rows are independent, and gathers them into regions.
//
// Each tensor gets a row type: its own, with the symbol `n` for the size of one axis, or with none
// for a weight. A call fits if the runtime takes it at those types, for then it holds for any
// number of rows, and so for a tile. The first row types are guesses, and a wrong one costs only a
// region.
//
// A region has all the calls of one stage that agree in their rows, grad mode and gradient paths.
// Whatever leaves a region starts a later stage, so no path leads out of one and back.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rewrite/pass.h"

namespace graphopt {

// How a region would do a call, or repeat a view.
struct RowCall {
  const Call* call = nullptr;  // Its arguments do not name the number of rows.
  Types operands, results;     // Row types.
};

struct Candidate {
  Size rows;
  std::vector<NodeId> nodes;          // In order: its calls, and the views of their results.
  bool has_separate_results = false;  // Its calls differ in their gradient paths.
};

struct Regions {
  std::vector<Candidate> candidates;
  SideTable<NodeId, RowCall> calls;  // Also of the views that lead to operands.
  // The calls that read a candidate's result, and why they are in none.
  std::vector<std::pair<NodeId, std::string>> ends;
  bool has_few_sequences = false;  // So `tiles_positions` makes a difference.
};

const Symbol& RowSymbol();
bool IsCopy(const Graph& graph, NodeId id);
bool IsView(const Graph& graph, NodeId id);

using NodeSet = std::function<bool(NodeId)>;
struct Formation {
  // Only these calls must agree in their gradient paths.
  NodeSet keeps_apart = [](NodeId) { return true; };
  // These are taken for copies, to see what regions there would be without them.
  NodeSet is_overlooked = [](NodeId) { return false; };
  // A few samples leave most lanes empty, so the positions of a sequence may be better rows.
  bool tiles_positions = false;
};

Regions FindRegions(PassContext& context, Unit& unit, const Formation& formation);

}  // namespace graphopt
