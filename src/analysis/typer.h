// Binds and types calls, remembering each answer. Real graphs repeat a few signatures thousands of
// times, so most questions cost one hash lookup.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include <string>
#include <tuple>

#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

struct Typing {
  Types results;
  std::string undecided;  // If not empty, why there are no results.
  std::vector<Condition> conditions;
};

class Typer {
 public:
  Typer(const OpTable& ops, Pool& pool) : ops_(ops), pool_(pool) {}

  // Null if the table does not know the call. Both throw Invalid for one that PyTorch refuses.
  const Call* Bind(const Syntax* syntax, const Types& operands);
  // The answer is valid until the next question.
  const Typing& Infer(const Call* call, Mode mode, const Types& operands);
  Effects EffectsOf(const Call* call, const Types& operands) const;

  const OpTable& ops() const { return ops_; }

 private:
  const OpTable& ops_;
  Pool& pool_;
  absl::flat_hash_map<std::pair<const Syntax*, Types>, const Call*> bindings_;
  absl::node_hash_map<std::tuple<const Call*, Mode, Types>, Typing> typings_;
};

template <class Range>
Types TypesOf(const Graph& graph, Range&& values) {
  Types types;
  for (const ValueId value : values) types.push_back(&graph.type(value));
  return types;
}

}  // namespace graphopt
