// Stores the activations that a training program saves in FP8, and restores them in the backward.
//
//   before:  forward saves h                after:  forward saves to_fp8(h / scale), scale
//            backward reads h                       backward reads to_bf16(q * scale)
//
// Legal:    each use in the backward tolerates rounding (tolerance.h), or can move to the forward
//           (substitutes.h). The forward's own results never change, and infinities and NaNs come
//           back as they were (fp8_codec.h).
// Pays:     if it frees the original: no input, weight or result shares its storage, and each saved
//           view of it is quantized too. Views of one tensor are stored once.
// Numerics: lossy. The inputs of norms (centring.h) and of convolutions (channel_centring.h) are
//           centred, and probabilities keep their sums.
#include "passes/quantize/activation_quantization.h"

#include <algorithm>

#include "passes/quantize/centring.h"
#include "passes/quantize/channel_centring.h"
#include "passes/quantize/round_trip.h"
#include "passes/quantize/scores.h"
#include "passes/quantize/selection.h"
#include "passes/quantize/storage_options.h"
#include "passes/quantize/substitutes.h"
#include "rewrite/memory_budget.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kNoBackward{"no-backward",
                             "The program saves nothing, since it is no training program.",
                             "Add --training, or capture with training=True."};
constexpr Reason kStatistic{"statistic", "The saved tensor scales many other numbers.",
                            "It is small beside what it scales, so leave it."};
constexpr Reason kNeedsPrecision{"needs-precision", "The backward needs the saved tensor exact.",
                                 "Rounding it would spoil the gradient. To free it, put this layer "
                                 "under activation checkpointing."};
constexpr Reason kUnknownUse{"unknown-use", "The saved tensor goes to an unknown op.",
                             "Only ops that graphopt knows may read a rounded value. To free it, "
                             "put this layer under activation checkpointing."};

// Beyond this a sigmoid or a tanh is flat, and a mask's huge constant would only spoil the scale.
constexpr double kSaturated = 32;

struct SavedView {
  Link link;
  std::vector<NodeId> steps;  // The forward's calls that lead to it, last first.
  bool saturates = false;     // One of those is a sigmoid or a tanh.
};

// A tensor, with the views of it that are saved.
struct Activation {
  ValueId base;
  std::vector<SavedView> views;
  ValueId substitute;  // Of the backward, if that is stored in its place.
  Outcome refusal;

  Values Received() const {
    Values received;
    for (const SavedView& view : views) received.push_back(view.link.received);
    return received;
  }
};

// A view that the backward can make again from its operand, which is no larger.
bool IsRepeatableView(const Graph& graph, NodeId id) {
  if (graph[id].call == nullptr || graph[id].has_recorded_types || graph[id].returns_tuple ||
      graph.num_operands(id) != 1 || !ViewedOperand(graph, id) || !EffectsOf(graph, id).is_pure()) {
    return false;
  }
  const Type &operand = graph.type(graph.operand(id, 0)), &view = graph.type(graph.result(id));
  // The backward may be reading a symbol off the view's shape.
  const auto stays_readable = [&](const Size& size) {
    return size.symbol() == nullptr || std::ranges::count(operand.shape, size) > 0;
  };
  return operand.dtype == view.dtype && operand.bytes() <= view.bytes() &&
         std::ranges::all_of(view.shape, stays_readable);
}

// Fills in the steps that lead to the saved value, and returns the tensor that they start from.
// The derivative of a sigmoid or a tanh cancels its result against one, so its input is the better
// one to round.
ValueId TraceBack(const Graph& graph, SavedView& view) {
  ValueId base = view.link.sent;
  const auto step_back = [&] {
    view.steps.push_back(graph.producer(base));
    base = graph.operand(view.steps.back(), 0);
  };
  const auto maker_is = [&](ValueId value, std::string_view name) {
    const NodeId id = graph.producer(value);
    return OpName(graph, id) == name && !graph[id].has_recorded_types &&
           IsFloat(graph.type(graph.operand(id, 0)).dtype) &&
           graph.type(graph.operand(id, 0)).device == graph.type(value).device;
  };
  while (IsRepeatableView(graph, graph.producer(base))) step_back();
  const ValueId uncast = maker_is(base, "_to_copy") ? graph.operand(graph.producer(base), 0) : base;
  if (!maker_is(uncast, "sigmoid") && !maker_is(uncast, "tanh")) return base;
  view.saturates = true;
  if (uncast != base) step_back();
  step_back();
  while (IsRepeatableView(graph, graph.producer(base))) step_back();
  return base;
}

// As a batch norm takes the mean row from a matrix.
bool SubtractsRow(const Graph& graph, NodeId id) {
  if (OpName(graph, id) != "sub.Tensor" || graph.num_operands(id) != 2) return false;
  const Type &result = graph.type(graph.result(id)), &row = graph.type(graph.operand(id, 1));
  return result.rank() == 2 && IsWorthCentring(result) && row.rank() > 0 &&
         row.shape.back() == result.shape.back() && row.numel() == row.shape.back();
}

class Quantizer {
 public:
  Quantizer(PassContext& context, const StorageOptions& options, const IsChosen& is_chosen)
      : context_(context),
        options_(options),
        selection_(context),
        module_(context.module()),
        forward_(module_.graph),
        backward_(module_.backward->graph),
        editor_(context),
        tolerance_(context.typer().ops(), *module_.backward, options.repeats_attention),
        substitutes_(editor_, tolerance_),
        centring_(backward_, tolerance_),
        is_masked_(FindMasked(forward_)) {
    FindActivations(is_chosen);
    Judge();
  }

  // Gives each call that would read a rounded value the form in which that does least harm.
  void PrepareBackward() {
    SideTable<NodeId, bool> is_rounded;
    for (const Activation& activation : activations_) {
      if (!activation.refusal.code.empty() || activation.substitute || !CanStore(activation))
        continue;
      for (const SavedView& view : activation.views)
        is_rounded[backward_.producer(view.link.received)] = true;
    }
    Rewriter& rewriter = editor_.backward();
    const NodeId first_new{backward_.id_limit()};
    rewriter.Sweep([&](NodeId id) {
      const auto reads_rounded = [&](ValueId operand) {
        return is_rounded[backward_.producer(operand)];
      };
      if (id >= first_new || std::ranges::none_of(backward_.operands(id), reads_rounded)) return;
      is_rounded[id] = !tolerance_.IsGradient(id);
      const Call* call = backward_[id].call;
      if (call == nullptr || !call->op->rounding_form) return;
      rewriter.Try(context_.pass(), id, [&] {
        rewriter.ExpandNode(id, call->op->rounding_form);
        return Applied("rounding-form");
      });
    });
    editor_.Finish();
  }

  void Quantize() {
    for (const Activation& activation : activations_)
      editor_.Try(activation.base, [&] { return Decide(activation); });
    editor_.Finish();
  }

  std::vector<Offer> Offers() {
    std::vector<Offer> offers;
    for (const Activation& activation : activations_) {
      const std::optional<Codec> codec = MeasureCodec(editor_, [&] { return Decide(activation); });
      if (!codec) continue;
      offers.push_back({.codec = *codec});
      for (const SavedView& view : activation.views) offers.back().sent.push_back(view.link.sent);
    }
    return offers;
  }

 private:
  void FindActivations(const IsChosen& is_chosen) {
    absl::flat_hash_map<ValueId, size_t> indices;
    for (const Link& link : editor_.Links()) {
      if (!options_.Takes(forward_.type(link.sent)) || !is_chosen(link.sent)) continue;
      SavedView view{link};
      const ValueId base = TraceBack(forward_, view);
      const auto [entry, is_new] = indices.try_emplace(base, activations_.size());
      if (is_new) activations_.push_back({base});
      activations_[entry->second].views.push_back(std::move(view));
    }
  }

  // Where it is made, and where it or anything that is recomputed from it is read.
  std::vector<LocationId> PlacesOf(const Activation& activation) {
    if (!selection_.names_modules()) return {};
    std::vector<LocationId> places = {forward_[forward_.producer(activation.base)].label.location};
    std::vector<ValueId> open;
    for (const SavedView& view : activation.views) open.push_back(view.link.received);
    for (absl::flat_hash_set<NodeId> seen; !open.empty();) {
      const ValueId value = open.back();
      open.pop_back();
      for (const Graph::UseId use : backward_.uses(value)) {
        const NodeId user = backward_[use].user;
        if (!seen.insert(user).second) continue;
        places.push_back(backward_[user].label.location);
        if (!tolerance_.IsGradient(user))
          std::ranges::copy(backward_.results(user), std::back_inserter(open));
      }
    }
    return places;
  }

  Outcome CheckAlone(Activation& activation) {
    const Type& type = forward_.type(activation.base);
    for (const Outcome& refusal :
         {selection_.CheckModules(PlacesOf(activation)), selection_.CheckSize(type)}) {
      if (!refusal.code.empty()) return refusal;
    }
    if (options_.excludes_inputs && editor_.forward().facts().storage().IsExternal(activation.base))
      return Missed(kExcluded, "it is an input, and exclude_inputs is set");
    if (type.rank() == 0 || type.shape.back() == 1 ||
        OpName(forward_, forward_.producer(activation.base)) == "rsqrt") {
      return Missed(
          kStatistic,
          "saved as it is: each of its numbers scales many, which would all share its error");
    }
    for (const SavedView& view : activation.views) {
      for (const Link& link : {view.link, Link{activation.base, view.link.received}}) {
        if (editor_.MayChange(link)) return editor_.RefuseAsWritten(link);
      }
      const NodeId user = tolerance_.ExactUse(view.link.received);
      if (user && activation.views.size() == 1)
        activation.substitute = substitutes_.For(view.link.received);
      if (!user || activation.substitute) continue;
      const bool is_known = backward_[user].call != nullptr;
      return Missed(is_known ? kNeedsPrecision : kUnknownUse,
                    "saved as it is: {} in the backward of {} {} bear its rounding{}",
                    TargetOf(backward_[user]), editor_.backward().blame().Where(user),
                    is_known ? "cannot" : "is not known to",
                    tolerance_.IsExactAttention(user) && !options_.repeats_attention
                        ? " without repeat_attention"
                        : "");
    }
    if (is_masked_[activation.base] &&
        !std::ranges::all_of(activation.views, &SavedView::saturates)) {
      return Missed(
          kNeedsPrecision,
          "saved as it is: it may hold a mask's huge constant, which would set its scale");
    }
    const ChannelUses uses = ChannelUsesOf(activation);
    const bool is_rectified = OpName(forward_, forward_.producer(activation.base)) == "relu";
    if (uses.axis && (uses.is_nonlinear || (uses.reads_signs && !is_rectified))) {
      return Missed(kNeedsPrecision,
                    "saved as it is: a convolution needs its channels centred, which would spoil "
                    "its small elements for another call");
    }
    return {};
  }

  ChannelUses ChannelUsesOf(const Activation& activation) {
    if (std::ranges::any_of(activation.views, &SavedView::saturates)) return {};
    return FindChannelUses(backward_, tolerance_, activation.Received(),
                           forward_.type(activation.base));
  }

  void Judge() {
    Storage& storage = editor_.forward().facts().storage();
    absl::flat_hash_set<ValueId> kept_alive;
    for (Activation& activation : activations_) {
      activation.refusal = CheckAlone(activation);
      if (activation.refusal.code.empty()) continue;
      const Type& type = forward_.type(activation.base);
      if (!editor_.IsHeldByCaller(activation.base)) {
        activation.refusal.gain.bytes = type.bytes() * (1 - 1.0 / ByteWidth(type.dtype));
      }
      for (const SavedView& view : activation.views)
        kept_alive.insert(storage.Root(view.link.sent));
    }
    if (context_.ignores_cost()) return;
    const auto stays_alive = [&](const SavedView& view) {
      return editor_.IsHeldByCaller(view.link.sent) ||
             kept_alive.contains(storage.Root(view.link.sent));
    };
    for (Activation& activation : activations_) {
      if (activation.refusal.code.empty() && std::ranges::all_of(activation.views, stays_alive)) {
        activation.refusal = Missed(
            kFreesNothing, "an input, a result or another saved value keeps its storage alive");
      }
    }
  }

  // `received` are the values of the backward that it stands for.
  bool ShouldCentre(const Type& type, absl::Span<const ValueId> received) {
    const auto is_wanted = [&](ValueId value) {
      return centring_.IsWanted(value) && backward_.type(value).shape.back() == type.shape.back();
    };
    return IsWorthCentring(type) && std::ranges::any_of(received, is_wanted) &&
           std::ranges::all_of(received, [&](ValueId value) { return centring_.IsAllowed(value); });
  }

  Outcome Store(const Activation& activation) {
    const Values received = activation.Received();
    editor_.forward().InsertBefore(editor_.AfterLastUse(activation.base),
                                   forward_.producer(activation.base));
    const Term wide(editor_.forward(), ToArg(activation.base));
    const RoundTrip trip{editor_, options_.codec, editor_.FirstUser(received)};
    Arg base;
    if (std::ranges::all_of(activation.views, &SavedView::saturates)) {
      base = trip.Plain(wide.Call("clamp", -kSaturated, kSaturated));
    } else if (const std::optional<int> axis = AxisOfProbabilities(forward_, activation.base)) {
      base = trip.KeepingSums(wide, *axis);
    } else if (std::ranges::none_of(activation.views, &SavedView::saturates) &&
               ShouldCentre(wide.type(), received)) {
      base = trip.Centred(wide);
    } else if (const ChannelUses uses = ChannelUsesOf(activation); uses.axis) {
      base = trip.ChannelCentred(wide, *uses.axis, uses.reads_signs);
    } else {
      base = trip.Plain(wide);
    }
    for (const SavedView& view : activation.views) {
      Arg restored = base;
      for (const NodeId step : std::views::reverse(view.steps)) {
        Args args = forward_[step].call->args;
        for (Arg& arg : args) arg.ReplaceRefs([&](Ref) { return restored; });
        restored = editor_.backward().Emit(*forward_[step].call->op, std::move(args));
      }
      editor_.backward().ReplaceWithFresh(view.link.received, restored);
    }
    return Applied("fp8", fmt::format("{} is saved as {}", ToString(forward_.type(activation.base)),
                                      Name(options_.codec.format)));
  }

  // Some refusals arise only while the edit is staged.
  bool CanStore(const Activation& activation) {
    return MeasureCodec(editor_, [&] { return Store(activation); }).has_value();
  }

  Outcome Decide(const Activation& activation) {
    if (!activation.refusal.code.empty()) return activation.refusal;
    return activation.substitute ? StoreSubstitute(activation) : Store(activation);
  }

  Outcome StoreSubstitute(const Activation& activation) {
    const NodeId maker = backward_.producer(activation.substitute);
    if (backward_.is_erased(maker)) return {};  // It has stood in for its other operand.
    const Term value(
        editor_.forward(),
        substitutes_.ComputeInForward(activation.substitute, activation.views.front().link.sent));
    const RoundTrip trip{editor_, options_.codec, maker};
    const auto restore = [&] {
      if (SubtractsRow(backward_, maker)) return trip.KeepingMeans(value);
      return ShouldCentre(value.type(), {activation.substitute}) ? trip.Centred(value)
                                                                 : trip.Plain(value);
    };
    editor_.backward().ReplaceWithFresh(activation.substitute, restore());
    return Applied(
        "fp8", fmt::format("the {} of {} is saved as {}", OpName(backward_, maker),
                           ToString(forward_.type(activation.base)), Name(options_.codec.format)));
  }

  PassContext& context_;
  const StorageOptions& options_;
  const Selection selection_;
  Module& module_;
  const Graph &forward_, &backward_;
  PairEditor editor_;
  Tolerance tolerance_;
  Substitutes substitutes_;
  Centring centring_;
  SideTable<ValueId, bool> is_masked_;
  std::vector<Activation> activations_;
};

bool Always(ValueId /*sent*/) { return true; }

// None, with a remark, if the GPU cannot cast to the format that was asked for.
std::optional<StorageOptions> OptionsForTarget(PassContext& context) {
  StorageOptions options(context);
  const Graph& graph = context.module().graph;
  const auto is_on_gpu = [&](ValueId value) {
    return graph.type(value).device.starts_with("cuda");
  };
  const std::optional<std::string> lack = context.backend().WhyNoGpuCast(options.codec.format);
  if (!lack || std::ranges::none_of(graph.operands(graph.last()), is_on_gpu)) return options;
  if (context.settings().WasSet("activation_quantization.format")) {
    context.Report(context.pass(), graph[graph.last()].label,
                   Missed(kTargetLacks, "{}; choose e5m2", *lack));
    return std::nullopt;
  }
  options.codec.format = DType::kFloat8E5M2;
  return options;
}

void QuantizeActivations(PassContext& context) {
  if (!OptionsForTarget(context)) return;
  const Graph& graph = context.module().graph;
  if (!context.module().backward) {
    return context.Report(context.pass(), graph[graph.last()].label,
                          Missed(kNoBackward, "only a training program saves activations"));
  }
  Selection(context).WarnOfUnmatchedPatterns();
  if (!HasMemoryBudget(context.settings())) SaveInFp8(context, Always);
}

}  // namespace

std::vector<Offer> OfferFp8(PassContext& context) {
  const std::optional<StorageOptions> options = OptionsForTarget(context);
  return options ? Quantizer(context, *options, Always).Offers() : std::vector<Offer>();
}

void SaveInFp8(PassContext& context, const IsChosen& is_chosen) {
  const std::optional<StorageOptions> options = OptionsForTarget(context);
  if (!options) return;
  Quantizer(context, *options, is_chosen).PrepareBackward();
  Quantizer(context, *options, is_chosen).Quantize();
}

Pass MakeActivationQuantization() {
  return {.name = "activation_quantization",
          .summary = "Stores the activations that a training program saves in FP8",
          .stages = {Stage::kPostGrad},
          .numerics = Numerics::kLossy,
          .options = StorageOptions::Declared(),
          .reasons = {kNoBackward, kStatistic, kNeedsPrecision, kUnknownUse},
          .run = QuantizeActivations,
          .kind = Pass::Kind::kStoringSavedValues,
          .is_opt_in = true};
}

}  // namespace graphopt
