// Runs a module's graphs node by node. A node that cannot be evaluated leaves a gap in its results
// and in whatever it may write, and the run goes on.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "eval/inputs.h"
#include "eval/jitter.h"
#include "eval/machine.h"
#include "eval/sizes.h"
#include "eval/value.h"
#include "ir/module.h"

namespace graphopt {

struct Returned {
  Arg structure;                // What the graph returns, with None for each leaf.
  std::vector<Value> leaves;    // In order.
  std::vector<Value> operands;  // Of the output node, which include a forward's saved values.
};

class Interpreter {
 public:
  Interpreter(const OpTable& ops, const Module& module, SizeBinding sizes, uint64_t seed,
              Dropouts dropouts, Jitter* jitter)
      : module_(module), sizes_(std::move(sizes)), machine_(ops, seed, dropouts), jitter_(jitter) {}

  // A backward may follow its forward.
  Returned Run(const Graph& graph, const Inputs& inputs);

  // `value` as the writes so far have left it.
  Value Current(Value value) const;
  bool WasWritten(const Value& value) const { return writes_.contains(value.tensor.storage); }

  // Those that may matter even if no result depends on them: errors, and unknown side effects.
  const std::vector<std::shared_ptr<const Gap>>& lasting_gaps() const { return lasting_gaps_; }
  bool has_gaps() const { return has_gaps_; }
  const ReferenceMachine& machine() const { return machine_; }

 private:
  // What writes have done to a storage, and so to all its views.
  struct Writes {
    std::shared_ptr<const Gap> gap;
    double tolerance = 0;
    int fp8_matmuls = 0;
    std::set<int> gained_gradient;  // By `Value::history`.
  };

  Value ReadAttribute(const Graph& graph, NodeId id, const Inputs& inputs) const;
  Returned Return(const Syntax& output, std::vector<Value> operands) const;
  std::vector<Value> RunCall(const Graph& graph, NodeId id, const std::vector<Value>& operands);
  std::vector<Value> Evaluate(const Graph& graph, NodeId id, const std::vector<Value>& operands,
                              const Effects& effects);
  // The substitute for each result of a node that is not run.
  Value Skip(std::shared_ptr<const Gap> gap, const std::vector<Value>& operands,
             const Effects& effects);

  const Module& module_;
  SizeBinding sizes_;
  ReferenceMachine machine_;
  Jitter* jitter_;                                                       // May be null.
  std::map<std::weak_ptr<Elements>, Writes, std::owner_less<>> writes_;  // Only ever looked up.
  std::shared_ptr<const Gap> missed_draw_;  // After one, no later draw is known.
  std::vector<std::shared_ptr<const Gap>> lasting_gaps_;
  bool has_gaps_ = false;
  int histories_ = 0;
};

}  // namespace graphopt
