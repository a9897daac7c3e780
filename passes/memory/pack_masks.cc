// Stores the boolean masks that a training program saves as bits.
//
//   before:  forward saves m: bool[n, 64]       after:  forward saves pack(m): uint8[n, 8]
//
// An axis is split into eight runs, and bit k of a byte comes from run k, so both directions work
// on whole rows.
//
// Legal:    the mask is not written later.
// Pays:     in memory, if no input or result keeps the mask alive.
// Numerics: bit-exact.
#include "passes/memory/pack_masks.h"

#include "passes/memory/padding.h"
#include "rewrite/memory_budget.h"
#include "rewrite/pair_editor.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr int64_t kBits = 8;

// The innermost axis that needs no padding, or else the longest whose length is known. -1 if none.
int ChooseAxis(const Shape& shape) {
  int longest = -1;
  for (int axis = static_cast<int>(shape.size()); axis-- > 0;) {
    if (ExactDiv(shape[axis], kBits)) return axis;
    const int64_t record = longest < 0 ? 1 : shape[longest].constant();
    if (shape[axis].is_constant() && shape[axis].constant() > record) longest = axis;
  }
  return longest;
}

// 1, 2, 4 and so on to 128, with `trailing` axes of length one.
Term BitValues(Builder& builder, const std::string& device, int trailing) {
  Shape shape(trailing + 1, 1);
  shape.front() = kBits;
  const Term places =
      Term(builder, kBits)
          .Call("arange", DType::kUInt8, Arg(), Named{Named::Kind::kDevice, device});
  return places.Call("new_ones", Arg::List({}))
      .Call("bitwise_left_shift.Tensor", places)
      .Reshape(shape);
}

Term Pack(const Term& mask, int axis) {
  const Term padded = PadToMultiple(mask, axis, kBits);
  Shape runs = padded.type().shape;
  runs[axis] = ExactDiv(runs[axis], kBits).value();
  runs.insert(runs.begin() + axis, kBits);
  const Term bits = padded.Reshape(runs) *
                    BitValues(mask.builder(), mask.type().device, mask.type().rank() - axis);
  return bits.Call("sum.dim_IntList", Arg::List({axis}), false, DType::kUInt8);
}

Term Unpack(const Term& bytes, int axis, const Size& length) {
  const Type& type = bytes.type();
  const Term bits =
      bytes.Call("unsqueeze", axis)
          .Call("bitwise_and.Tensor", BitValues(bytes.builder(), type.device, type.rank() - axis));
  Shape shape = type.shape;
  shape[axis] *= kBits;
  return Trim(bits.Cast(DType::kBool).Reshape(shape), axis, length);
}

Outcome PackMask(PassContext& context, PairEditor& editor, const Link& link) {
  const Graph& graph = context.module().graph;
  const Type& type = graph.type(link.sent);
  if (ChooseAxis(type.shape) < 0)
    return Missed(kNotProvable, "no axis of {} is known to hold several elements", ToString(type));
  if (editor.MayChange(link)) return editor.RefuseAsWritten(link);
  if (!context.ignores_cost()) {
    if (type.bytes() < context.option<double>("size_in_mb") * kMegabyte) {
      return Missed(kTooSmall, "it has {:.3g} MB, and size_in_mb is {}", type.bytes() / kMegabyte,
                    context.option<double>("size_in_mb"));
    }
    if (editor.IsHeldByCaller(link.sent) || !DenseOrder(type)) {
      return Missed(kFreesNothing, "it is an input, a result or a view of another mask");
    }
  }
  return SaveAsBits(editor, link);
}

void PackMasks(PassContext& context) {
  if (!context.module().backward || HasMemoryBudget(context.settings())) return;
  PairEditor editor(context);
  for (const Link& link : editor.Links()) {
    const Type& type = context.module().graph.type(link.sent);
    if (!type.is_tensor() || type.dtype != DType::kBool || type.bytes() <= 1) continue;
    editor.Try(link.sent, [&] {
      Outcome outcome = PackMask(context, editor, link);
      if (!outcome.applied && !editor.IsHeldByCaller(link.sent))
        outcome.gain.bytes = type.bytes() * (kBits - 1) / kBits;
      return outcome;
    });
  }
  editor.Finish();
}

}  // namespace

Outcome SaveAsBits(PairEditor& editor, const Link& link) {
  const Graph& graph = editor.forward().graph();
  const Type& type = graph.type(link.sent);
  const int axis = ChooseAxis(type.shape);
  if (axis < 0) GiveUp("{} does not pack into bits", ToString(type));
  editor.forward().InsertBefore(editor.AfterLastUse(link.sent), graph.producer(link.sent));
  const Term value(editor.forward(), ToArg(link.sent));
  const bool is_mask = type.dtype == DType::kBool;
  // A NaN lets the gradient through, as it does in a ReLU's backward.
  const Term mask = is_mask ? value : value.Call("le.Scalar", 0).Call("logical_not");
  const Term bytes(editor.backward(), editor.Save(Pack(mask, axis)));
  editor.backward().InsertBefore(editor.FirstUser({link.received}));
  editor.backward().ReplaceWithFresh(link.received,
                                     Unpack(bytes, axis, type.shape[axis]).Cast(type.dtype));
  return Applied(is_mask ? "bits" : "signs",
                 fmt::format("{} is saved as {}", ToString(type), ToString(bytes.type())));
}

Pass MakePackMasks() {
  return {.name = "pack_masks",
          .summary = "Stores the boolean masks that a training program saves as bits",
          .stages = {Stage::kPostGrad},
          .options = {{"size_in_mb", 0.0, "Smaller masks stay as they are"}},
          .run = PackMasks,
          .kind = Pass::Kind::kStoringSavedValues};
}

}  // namespace graphopt
