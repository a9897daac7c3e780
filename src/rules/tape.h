// Runs calls at once with the reference evaluator, and remembers them, as autograd does.
#pragma once

#include <deque>
#include <optional>
#include <tuple>
#include <vector>

#include "eval/machine.h"

namespace graphopt::rules {

class Tape final : public Builder {
 public:
  Tape(ReferenceMachine& machine, Mode mode)
      : Builder(machine.ops()), machine_(machine), mode_(mode) {}

  Ref Add(const Type& type, const Elements& elements);
  const Type& type(Ref ref) const override { return values_[ref.index].type; }
  const Tensor& data(Ref ref) const { return values_[ref.index].tensor; }
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;

  // Of the first `count` values that were added. One that no gradient reaches has none. Throws
  // Undecided if a call on the way has no derivative rule.
  std::vector<std::optional<Elements>> Gradients(Ref result, const Elements& tangent, size_t count);

  // Moves each new float by up to this share of itself, as rounding in another order would.
  // Among numbers that were chosen to tie, small halves and integers are taken to be exact.
  void ShakeBy(double share, Rng& rng, bool keeps_ties) { shake_ = {share, &rng, keeps_ties}; }

  // What the calls so far have met.
  DType coarsest = DType::kFloat64;
  bool has_float16 = false, has_subnormal = false;
  bool made_infinity = false, made_nan = false;  // From finite operands.

 private:
  struct Record {
    const Op* op;
    Args args, results;
  };

  Arg Run(const Op& op, const Args& args);
  void Observe(const Args& args, const Value& result);
  void PullBack(const Record& record, Args& sums, std::vector<bool>& is_reached);
  Arg SumTo(const Arg& gradient, const Type& operand);

  ReferenceMachine& machine_;
  Mode mode_;
  std::tuple<double, Rng*, bool> shake_ = {0, nullptr, false};
  std::deque<Value> values_;
  std::vector<Record> records_;
};

}  // namespace graphopt::rules
