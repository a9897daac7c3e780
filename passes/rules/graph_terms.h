// A graph as patterns see it: through its views, casts and no-ops, and as terms.
#pragma once

#include <vector>

#include "analysis/node_call.h"
#include "rules/terms.h"

namespace graphopt::rules {

// Refs are the graph's values.
class GraphScope final : public Scope {
 public:
  explicit GraphScope(const Graph& graph) : graph_(graph) {}
  const Type& type(Ref ref) const override { return graph_.type({ref.index}); }

 private:
  const Graph& graph_;
};

// Of a value of the graph, or a list of them.
inline ValueId FirstOf(const Arg& values) {
  return {(values.is<Ref>() ? values : values.items().front()).get<Ref>().index};
}

// Whether the node is a view, a copy or a cast of its first operand, or changes nothing.
bool IsTransparent(const Graph& graph, NodeId node);

// The value, and then what it comes from through a few such nodes.
Values SourcesOf(const Graph& graph, ValueId value);

// The terms of values, over `leaves`. Adds the nodes in between to `nodes`. Throws Undecided if one
// comes from anything else, or through a call with effects.
Arg TermsOf(const Graph& graph, Arg values, const Args& leaves, Terms& terms,
            std::vector<NodeId>& nodes);

}  // namespace graphopt::rules
