// Turns calls into steps, and then differentiates them.
//
// Each buffer has a gradient of its own shape, so a view's gradient is the same view of that, and
// needs no rule. Other ops use the derivatives in their entries, which build through this too.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <functional>

#include "ops/op_table.h"
#include "runtime/steps.h"

namespace graphopt::tiles {

// Throws Undecided for a call that mixes the rows, or that the runtime has no kernel for.
class TileBuilder final : public Builder {
 public:
  TileBuilder() : Builder(OpTable::BuiltIn()) {}

  Arg AddOperand(const Type& type, int index);
  Arg Define(Type type, View view);
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;
  const Type& type(Ref ref) const override { return values_[ref.index].type; }
  // Of a tensor or a number. In the backward, that counts as saving it.
  View Read(const Arg& arg);
  // The same without that.
  const View& ViewOf(const Arg& tensor) const { return values_[tensor.get<Ref>().index].view; }

  // Gives the result the gradient in that slot.
  void Seed(const Arg& result, int index);
  void RunBackward();
  // Returns false if none has reached the operand.
  bool StoreGradient(const Arg& operand, int index);
  // Whether the backward reads it, as autograd would.
  bool IsSaved(const Arg& tensor) const { return saved_.contains(ViewOf(tensor).buffer); }

  // Of one row, in the first so many buffers, besides the operands.
  int64_t CountSavedElements(size_t buffers) const;

  // For lowerings. `adjoint` gets the gradient of `result`, if it has one.
  void OnGradient(const View& result, std::function<void(const View& gradient)> adjoint);
  Destination GradientOf(const View& view);
  void AddGradient(const Arg& tensor, const View& gradient);
  bool TakesGradient(const Arg& arg) const { return arg.is<Ref>() && tensor(arg).requires_grad; }
  bool is_in_backward() const { return is_in_backward_; }

  Steps steps;

 private:
  struct Value {
    Type type;
    View view;
  };

  Results Infer(const Invocation& call) const;
  void ApplyDerivatives(const Op& op, const Args& args, const Args& results, const View& gradient);

  std::deque<Value> values_;
  std::vector<std::function<void()>> tape_;
  bool is_in_backward_ = false;
  // From here on, the buffers belong to the derivative at hand.
  size_t first_unclaimed_ = SIZE_MAX;
  absl::flat_hash_map<int, int> gradients_, saved_;  // By buffer.
};

}  // namespace graphopt::tiles
