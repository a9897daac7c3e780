// Runs one call at a time on concrete data.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "eval/rng.h"
#include "eval/value.h"
#include "ops/op.h"

namespace graphopt {

enum class Dropouts : uint8_t {
  kDraw,
  kKeepAll,  // For comparing programs that may draw their masks in different orders.
};

class ReferenceMachine final : public Machine {
 public:
  ReferenceMachine(const OpTable& ops, uint64_t seed, Dropouts dropouts)
      : Machine(ops), rng_(seed, Rng::Purpose::kOps), dropouts_(dropouts) {}

  // The Refs in `args` index `operands`, and the sizes are constant. Throws what the op's rules do.
  std::vector<Value> Run(const Op& op, Args args, absl::Span<const Value> operands, Mode mode);

  // How many elements have gone through a dropout, by its rate.
  const std::map<double, int64_t>& dropout_draws() const { return dropout_draws_; }

  using Machine::Emit;
  Arg Emit(const Op& op, Args args) override;
  const Type& type(Ref ref) const override { return values_[ref.index].type; }
  const Tensor& data(Ref ref) const override { return values_[ref.index].tensor; }
  Elements DrawUniform(int64_t count) override { return rng_.Uniform(count); }
  Elements DrawDropoutMask(int64_t count, double p) override;

 private:
  // A tensor becomes a Ref. Anything else becomes a literal, which is what kernels can read.
  Arg Hold(Value value);
  Arg RunKernel(const Evaluation& call);

  Rng rng_;
  Dropouts dropouts_;
  std::map<double, int64_t> dropout_draws_;
  Mode mode_;
  std::deque<Value> values_;  // The tensors of the call at hand.
};

}  // namespace graphopt
