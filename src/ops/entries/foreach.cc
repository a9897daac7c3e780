// Writes to many tensors in one call, which is how writes to separate buffers are batched.
#include "ops/entries/common/movement.h"
#include "ops/entries/common/writes.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// Under autograd, the lists would tie the gradients of their items together.
bool IsUntracked(const Invocation& call) {
  bool requires_grad = false;
  for (const Arg& arg : call.args())
    arg.ForEachRef([&](Ref ref) { requires_grad |= call.scope().type(ref).requires_grad; });
  return !requires_grad;
}

Arg AllItems(const Siblings& siblings, std::string_view name) {
  Args items;
  for (const Arg& each : siblings.Each(name))
    each.ForEachLeaf([&](const Arg& item) { items.push_back(item); });
  return Arg::List(items);
}

Arg BatchCopies(Builder& builder, const Siblings& siblings) {
  builder.Emit("_foreach_copy_",
               {AllItems(siblings, "self"), AllItems(siblings, "src"), siblings["non_blocking"]});
  return Arg::List(siblings["self"].is<Ref>() ? siblings.Each("self") : Args(siblings.count()));
}

// The definition of a `_foreach_` op: `single` on each item of its lists.
Expansion OneByOne(const char* single) {
  return [single](Builder& builder, const Invocation& call) {
    const size_t count = call["self"].items().size();
    for (size_t i = 0; i < count; ++i) {
      Args args;
      for (const Arg& arg : call.args()) {
        if (arg.is_sequence() && arg.items().size() != count) Fail("its lists differ in length");
        args.push_back(arg.is_sequence() ? arg.items()[i] : arg);
      }
      builder.Emit(single, std::move(args));
    }
    return Arg();
  };
}

Op& AddForeach(OpTable& table, std::string_view schema, const char* single) {
  return table.Add(schema)
      .Typed(NoResult, StrideUse::kIgnored)
      .TrainedAs(OneByOne(single))
      .Evaluated([single](const Evaluation& call, absl::Span<Tensor>) {
        OneByOne(single)(call.machine(), call);
      })
      .WithEffects([](const Invocation&, Effects& effects) { effects.aliases.clear(); });
}

}  // namespace

void BatchAsForeachAdd(Op& op) {
  const auto batch = [](Builder& builder, const Siblings& siblings) {
    Arg targets = AllItems(siblings, "self");
    builder.Emit("_foreach_add_.Scalar", {targets, siblings["other"]});
    return targets;
  };
  op.Batched(Family::kWrite, batch, {{"self"}}).BatchedOnlyIf([](const Invocation& call) {
    return !call["other"].is<Ref>() && call["alpha"] == Arg(1) && IsUntracked(call);
  });
}

void BatchAsForeachCopy(Op& op) {
  op.Batched(Family::kWrite, BatchCopies, {{"self"}, {"src"}})
      .BatchedOnlyIf([](const Invocation& call) {
        if (!IsUntracked(call)) return false;
        if (call["self"].is_sequence()) return true;
        return SameButForStrides(call.tensor("self"), call.tensor("src"));
      });
}

void AddForeachOps(OpTable& table) {
  AddForeach(table, "aten._foreach_add_.Scalar(Tensor(a!)[] self, Scalar scalar) -> ()",
             "add_.Tensor");
  BatchAsForeachCopy(AddForeach(
      table, "aten._foreach_copy_(Tensor(a!)[] self, Tensor[] src, bool non_blocking=False) -> ()",
      "copy_"));
}

}  // namespace graphopt
