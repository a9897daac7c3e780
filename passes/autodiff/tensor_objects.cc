#include "passes/autodiff/tensor_objects.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "ops/autocast.h"
#include "ops/entries/attention.h"
#include "ops/geometry.h"

namespace graphopt {

Arg TensorObjects::AddFresh(ValueId value) {
  const auto index = static_cast<uint32_t>(objects_.size());
  Hold(objects_.emplace_back(Object{.root = index}), value);
  return Ref{index};
}

Arg TensorObjects::AddInput(ValueId value) {
  Arg object = AddFresh(value);
  Of(object).input = value;
  return object;
}

void TensorObjects::Hold(Object& object, ValueId value) {
  Type type = tape_.graph().type(value);
  type.requires_grad = tape_.NeedsGradient(value);
  if (type.requires_grad && !IsFloat(type.dtype)) GiveUp("its gradient would be complex");
  object.value = value;
  object.type = pool_.Intern(type);
  object.version = objects_[object.root].version;
}

ValueId TensorObjects::Read(const Arg& object) {
  std::vector<Object*> stale;
  const uint32_t version = RootOf(object).version;
  for (Object* each = &Of(object); each->version != version; each = &Of(each->view->args.front())) {
    stale.push_back(each);
  }
  for (Object* each : std::views::reverse(stale)) {
    const View& view = *each->view;
    Args args = ValuesOf(view.args);
    tape_.set_tracking(view.is_tracked);
    const Arg results = tape_.Emit(*view.op, std::move(args));
    Hold(*each, ToValue(results.is<Ref>() ? results : results.items()[view.result]));
  }
  return Of(object).value;
}

Args TensorObjects::ValuesOf(Args args) {
  for (Arg& arg : args) arg.ReplaceRefs([&](Ref ref) { return ToArg(Read(ref)); });
  return args;
}

Arg TensorObjects::Emit(const Op& op, Args args) {
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) -> Arg {
      Read(ref);
      const DType dtype = AutocastDType(op, mode_, type(ref));
      return dtype == type(ref).dtype ? ref : Cast(ref, dtype);
    });
  }
  const absl::Cleanup restore = [this, outer = mode_] { mode_ = outer; };
  mode_ = ModeWithin({op, args, *this, mode_});
  const Invocation call(op, args, *this, mode_);
  if (op.training_form && op.family == Family::kAttention && !tape_.target().has_fused_attention)
    return AttendStepwise(*this, call);
  // An op with derivatives stays whole, unless its form is there to show what it writes.
  const bool stays = !op.derivatives.empty() && (!op.effects_rule || EffectsOf(call).random);
  if (op.training_form && !stays) return op.training_form(*this, call);
  if (op.expansion()) return op.expansion()(*this, call);
  if (op.functional != nullptr) {
    Write(args.front(), Emit(*op.functional, args));
    return args.front();
  }
  const Effects effects = EffectsOf(call);
  if (effects.barrier || !effects.writes.empty()) GiveUp("it has no derivative rule");
  return Record(call, /*may_view=*/!effects.aliases.empty());
}

Arg TensorObjects::Record(const Invocation& call, bool may_view) {
  const Op& op = call.op();
  const Args args(call.args().begin(), call.args().end());
  Args values = ValuesOf(args);
  tape_.set_tracking(mode_.grad);
  Arg results = tape_.Emit(op, std::move(values));
  size_t index = 0;
  results.ReplaceRefs([&](Ref ref) {
    const ValueId value{ref.index};
    if (op.derivatives.empty() && tape_.NeedsGradient(value)) GiveUp("it has no derivative rule");
    Arg object = AddFresh(value);
    if (may_view && (op.stride_use != StrideUse::kViewOrCopy ||
                     ViewStrides(call.input(), tape_.type(ref).shape))) {
      Of(object).root = Of(args.front()).root;
      Of(object).version = RootOf(object).version;
      Of(object).view = {&op, args, index++, mode_.grad && op.differentiable_results > 0};
    }
    return object;
  });
  return results;
}

void TensorObjects::Write(const Arg& target, const Arg& source) {
  Object& root = RootOf(target);
  if (root.is_pinned) GiveUp("it writes to storage that another input or an unknown view shares");
  if (IsExpanded(*root.type) && tensor(target).numel() != root.type->numel())
    GiveUp("it writes to a part of an expanded tensor, which changes other parts too");
  Arg value = ToArg(Read(source));
  bool is_tracked = mode_.grad;
  for (const Object* each = &Of(target); each->view; each = &Of(each->view->args.front())) {
    is_tracked &= each->view->is_tracked;
  }
  if (tape_.NeedsGradient(ToValue(value))) {
    if (!is_tracked) GiveUp("it writes a value that needs a gradient to a detached view");
    if (root.input) GiveUp("it changes an input, and with it that input's gradient history");
  }

  Read(target);
  tape_.set_tracking(is_tracked);
  value = tape_.Cast(value, tensor(target).dtype);
  for (const Object* each = &Of(target); each->view; each = &Of(each->view->args.front())) {
    const View& view = *each->view;
    if (!view.op->write_back) GiveUp("it writes through {}", view.op->schema.target);
    value =
        view.op->write_back(tape_, {*view.op, ValuesOf(view.args), tape_, {}}, view.result, value);
  }
  ValueId written = ToValue(WithStrides(value, *root.type));
  // Autograd does not see such a write, and goes on with the history that the storage had.
  if (!is_tracked && tape_.NeedsGradient(root.value)) written = tape_.Divert(written, root.value);
  ++root.version;
  Hold(root, written);
}

Arg TensorObjects::WithStrides(const Arg& value, const Type& like) {
  const Type& type = tape_.tensor(value);
  if (type.shape != like.shape || SameStrides(type, like)) return value;
  const Named device{Named::Kind::kDevice, like.device};
  return Term(tape_, Arg::List(like.shape))
      .Call("empty_strided", Arg::List(like.strides), like.dtype, Arg(), device)
      .Call("copy", value);
}

void TensorObjects::Restride(const Arg& object, const Type& like) {
  if (!like.is_tensor()) return;
  const Arg value = ToArg(Read(object));
  tape_.set_tracking(true);
  const Arg restrided = WithStrides(value, like);
  if (restrided == value) return;
  Of(object) = {.root = object.get<Ref>().index};
  Hold(Of(object), ToValue(restrided));
}

void TensorObjects::StoreWrittenInputs() {
  for (Object& object : objects_) {
    if (!object.input || object.value == object.input) continue;
    tape_.Attribute(tape_.graph().label(object.value));
    tape_.set_tracking(false);
    // `fill_` takes an expanded tensor, but `copy_` only the part that does not repeat.
    Args sides = {ToArg(object.input), ToArg(object.value)};
    const Type& type = tape_.graph().type(object.input);
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (type.strides[axis] != 0 || type.shape[axis] == 1) continue;
      for (Arg& side : sides) side = tape_.Emit("slice.Tensor", {side, axis, 0, 1});
    }
    tape_.Emit("copy_", std::move(sides));
    ++object.version;
    Hold(object, object.input);
  }
}

}  // namespace graphopt
