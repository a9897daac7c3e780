#include "runtime/tile_builder.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "ops/rules.h"
#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

Slot SlotOf(Slot::Role role, int index, const Type& type) {
  return {role, index, RowAxis(type).value_or(-1)};
}

// As floats, large ones are only near their values. Those that a derivative counts are small.
void CheckHasNoIntegers(const Invocation& call) {
  for (const Arg& arg : call.args()) {
    arg.ForEachRef([&](Ref ref) {
      if (CategoryOf(call.scope().type(ref).dtype) == Category::kInteger)
        GiveUp("the runtime takes integers only as indices");
    });
  }
}

}  // namespace

Arg TileBuilder::AddOperand(const Type& type, int index) {
  return Define(type, steps.Import(SlotOf(Slot::kOperand, index, type), ExtentsOf(type)));
}

Arg TileBuilder::Define(Type type, View view) {
  values_.push_back({std::move(type), std::move(view)});
  return Ref{static_cast<uint32_t>(values_.size() - 1)};
}

Results TileBuilder::Infer(const Invocation& call) const {
  Results results;
  if (!RecordConditions([&] { results = InferResults(ops(), call); }).empty())
    GiveUp("it depends on the number of rows");
  bool has_rows = false;
  for (const Arg& arg : call.args())
    arg.ForEachRef([&](Ref ref) { has_rows |= RowAxis(type(ref)).has_value(); });
  for (const Type& result : results) {
    if (!result.is_tensor() && result.kind != Type::Kind::kNone) GiveUp("its result is no tensor");
    if (result.is_tensor() && has_rows && !RowAxis(result)) GiveUp("it mixes the rows");
  }
  return results;
}

Arg TileBuilder::Emit(const Op& op, Args args) {
  const Invocation call(op, args, *this, {});
  const Lowering* lowering = FindLowering(op);
  if (lowering == nullptr && !op.expansion()) GiveUp("the runtime has no kernel for {}", op.name);
  const Results types = Infer(call);
  if (lowering == nullptr) return op.expansion()(*this, call);
  if (lowering->expansion) return lowering->expansion(*this, call);
  if (!is_in_backward_ && !IsView(op) && !op.is(Trait::kGathers)) CheckHasNoIntegers(call);

  const Views views = lowering->emit(Site(call, *this, types));
  Args results;
  for (size_t i = 0; i < views.size(); ++i) {
    if (types[i].dtype == DType::kBFloat16 && !IsView(op) && !op.is(Trait::kConcat))
      steps.MapInto(views[i], Function::kRoundToBFloat16, {views[i]});
    results.push_back(Define(types[i], views[i]));
  }
  if (lowering->uses_derivatives && types[0].requires_grad) {
    OnGradient(views[0], [this, &op, args = std::move(args), results](const View& gradient) {
      ApplyDerivatives(op, args, results, gradient);
    });
  }
  return op.schema.returns_tuple ? Arg::List(results) : results[0];
}

View TileBuilder::Read(const Arg& arg) {
  if (!arg.is<Ref>()) {
    const double number = ToNumber(arg);
    if (std::isfinite(number) && std::abs(number) > std::numeric_limits<float>::max())
      GiveUp("{} is beyond float32", number);
    return steps.Constant(number);
  }
  const View& view = ViewOf(arg);
  if (!is_in_backward_) return view;
  const auto [entry, is_new] = saved_.try_emplace(view.buffer, view.buffer);
  const Buffer buffer = steps.buffers[view.buffer];
  const bool is_operand = buffer.kind == Buffer::Kind::kWeight ||
                          (buffer.slot.role == Slot::kOperand && buffer.slot.row_axis >= 0);
  if (is_new && is_operand)
    entry->second =
        steps.Import({Slot::kSavedOperand, buffer.slot.index, buffer.slot.row_axis}, {buffer.count})
            .buffer;
  const int saved = entry->second;
  saved_.try_emplace(saved, saved);
  return view.In(saved);
}

int64_t TileBuilder::CountSavedElements(size_t buffers) const {
  int64_t count = 0;
  for (const auto& [buffer, read_as] : saved_) {
    if (std::cmp_less(read_as, buffers) && buffer > 0) count += steps.buffers[buffer].count;
  }
  return count;
}

void TileBuilder::OnGradient(const View& result, std::function<void(const View&)> adjoint) {
  if (is_in_backward_) return;
  tape_.emplace_back([this, result, adjoint = std::move(adjoint)] {
    if (const auto found = gradients_.find(result.buffer); found != gradients_.end())
      adjoint(result.In(found->second));
  });
}

Destination TileBuilder::GradientOf(const View& view) {
  const auto [entry, is_new] = gradients_.try_emplace(view.buffer);
  if (!is_new) return {view.In(entry->second), /*adds=*/true};
  const Buffer buffer = steps.buffers[view.buffer];
  const bool is_weight = steps.IsShared(view);
  const View whole = is_weight
                         ? steps.Import({Slot::kOperandGradient, buffer.slot.index}, {buffer.count})
                         : steps.NewTile({buffer.count});
  entry->second = whole.buffer;
  const bool needs_zeros = !is_weight && !steps.IsWhole(view);
  if (needs_zeros) steps.MapInto(whole, Function::kCopy, {steps.Constant(0)});
  return {view.In(whole.buffer), needs_zeros};
}

void TileBuilder::AddGradient(const Arg& tensor, const View& gradient) {
  if (!TakesGradient(tensor)) return;
  const View& view = ViewOf(tensor);
  const auto is_plain = [&](const View& each) {
    return !steps.IsShared(each) && steps.IsWhole(each) && each.is_dense();
  };
  // A first gradient that nothing else has is taken as it is.
  if (std::cmp_greater_equal(gradient.buffer, first_unclaimed_) && is_plain(gradient) &&
      is_plain(view) && view.count() == gradient.count() &&
      gradients_.try_emplace(view.buffer, gradient.buffer).second) {
    first_unclaimed_ = gradient.buffer + 1;
    return;
  }
  steps.Sum(GradientOf(view), gradient);
}

void TileBuilder::ApplyDerivatives(const Op& op, const Args& args, const Args& results,
                                   const View& gradient) {
  Args gradients(results.size());
  gradients[0] = Define(Type::Tensor(tensor(results[0]).dtype, tensor(results[0]).shape), gradient);
  std::vector<bool> is_wanted;
  for (const Arg& arg : args) is_wanted.push_back(TakesGradient(arg));
  const Pullback pullback({op, args, *this, {}}, *this, results, gradients, is_wanted);
  for (size_t i = 0; i < args.size(); ++i) {
    if (!is_wanted[i] || !op.PassesGradientTo(i)) continue;
    const auto is_for_it = [&](const Derivative& each) {
      return each.parameters[0] == op.schema.parameters[i].name;
    };
    const auto derivative = std::ranges::find_if(op.derivatives, is_for_it);
    if (derivative == op.derivatives.end()) GiveUp("the runtime cannot differentiate {}", op.name);
    first_unclaimed_ = steps.buffers.size();
    const Arg found = derivative->rule(pullback);
    const Arg& own = found.is_sequence() ? found.items()[0] : found;
    // Autograd sends zeros, and not None, through a function that is constant in places.
    AddGradient(args[i], own.is_none() ? steps.Constant(0) : ViewOf(own));
    first_unclaimed_ = SIZE_MAX;
  }
}

void TileBuilder::Seed(const Arg& result, int index) {
  first_unclaimed_ = steps.buffers.size();
  AddGradient(result, steps.Import(SlotOf(Slot::kResult, index, tensor(result)),
                                   ExtentsOf(tensor(result))));
  first_unclaimed_ = SIZE_MAX;
}

void TileBuilder::RunBackward() {
  is_in_backward_ = true;
  for (const std::function<void()>& adjoint : std::views::reverse(tape_)) adjoint();
}

bool TileBuilder::StoreGradient(const Arg& operand, int index) {
  const View& view = ViewOf(operand);
  const auto found = gradients_.find(view.buffer);
  if (found == gradients_.end()) return false;
  if (!steps.IsShared(view))
    steps.Store(SlotOf(Slot::kOperandGradient, index, tensor(operand)), view.In(found->second));
  return true;
}

}  // namespace graphopt::tiles
