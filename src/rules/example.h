// Types and attributes for a rule's variables, without data.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "rules/bindings.h"

namespace graphopt::rules {

struct Example {
  explicit Example(const Rule& rule) : bindings(rule) {}

  Bindings bindings;          // Of the variables. Their Refs index `tensors`.
  std::vector<Type> tensors;  // With constant sizes.
  Mode mode;

  double CountElements() const;
  // Each size once, the largest first.
  std::vector<int64_t> Sizes() const;
  // With `change(size)` for each size, in the shapes and in the attributes that are sizes.
  Example Resized(const std::function<Size(const Size&)>& change) const;
  Example Resized(int64_t from, int64_t to) const;
  std::string NameOf(size_t tensor) const;
  // "x: f32[2, 3]" or "dim = 1" for each variable, with `suffix(tensor)` after the first kind.
  std::vector<std::string> Describe(const std::function<std::string(size_t)>& suffix = {}) const;
};

// The types of a pattern's steps for an example.
class TypedPattern final : public Builder {
 public:
  TypedPattern(const OpTable& ops, const Example& example);

  const Type& type(Ref ref) const override { return types_[ref.index]; }
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;

  Bindings bindings;
  // If the rule does not take the example: why, and the step, or else the pattern's end.
  std::optional<std::string> refusal;
  StepId refused_at;

 private:
  void Compute();

  Mode mode_;
  std::deque<Type> types_;
};

inline bool Accepts(const OpTable& ops, const Example& example) {
  return !TypedPattern(ops, example).refusal;
}

// Small examples that stand for a place in a graph: they have its dtypes, ranks, broadcasts,
// layouts, attributes and modes. A symbolic size is also tried at zero and one, if it may be.
// Throws Undecided if there is none.
std::vector<Example> ExamplesLike(const OpTable& ops, const Example& site);

// The variables' types and values as `scope` has them, so perhaps with symbolic sizes.
Example SiteOf(const Bindings& bindings, const Scope& scope, Mode mode);

}  // namespace graphopt::rules
