// The values of a rule's steps in one use of it, and computing them with any Builder.
#pragma once

#include <absl/container/inlined_vector.h>

#include <optional>
#include <string>
#include <vector>

#include "ops/op_table.h"
#include "rules/rule.h"

namespace graphopt::rules {

// `item` says which item of the rule's lists is meant. A step that is not repeated ignores it.
class Bindings {
 public:
  explicit Bindings(const Rule& rule) : rule_(&rule), values_(rule.steps.size()) {}

  const Rule& rule() const { return *rule_; }
  size_t CountOf(StepId id) const { return rule()[id].is_repeated ? length : 1; }
  // Null if the step has no value yet.
  const Arg* Find(StepId id, size_t item = 0) const;
  const Arg& Get(StepId id, size_t item = 0) const;
  void Set(StepId id, size_t item, std::optional<Arg> value);
  // For each of them, and each item.
  Args Get(const std::vector<StepId>& ids) const;
  // The step's call, with values in place of steps.
  Syntax Fill(StepId id, size_t item) const;

  // These throw what the ops' rules do, and Invalid for a call that has effects.
  Arg Compute(StepId id, size_t item, Builder& builder) const;
  void ComputeStep(StepId id, Builder& builder);
  void ComputeBlock(const Block& block, Builder& builder);

  // Checks the variables' types, and gives the sizes in them to their symbols. Says why not.
  std::optional<std::string> BindSymbols(const Scope& scope);
  // After that, says which of the rule's conditions is false, or not known to be true.
  std::optional<std::string> CheckConditions(Builder& builder);

  size_t length = 0;  // Of the lists, once it is known.

 private:
  bool Unify(const Extent& extent, const Arg& value);
  bool Fits(const std::vector<Extent>& extents, const Shape& shape);

  const Rule* rule_;
  std::vector<absl::InlinedVector<std::optional<Arg>, 1>> values_;
};

}  // namespace graphopt::rules
