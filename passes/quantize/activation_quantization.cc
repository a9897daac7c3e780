#include "passes/quantize/activation_quantization.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "pass/rewriter.h"
#include "passes/quantize/fp8_codec.h"
#include "passes/quantize/tolerance.h"

namespace graphopt {
namespace {

constexpr double kMegabyte = 1 << 20;

struct SavedView {
  size_t index;               // In the list of saved values.
  std::vector<NodeId> steps;  // The forward's views that lead to it, last first.
};

// A tensor, with the views of it that are saved.
struct Activation {
  ValueId base;
  std::vector<SavedView> views;
  Outcome refusal;
};

std::vector<DType> ParseWideFloats(const std::string& list) {
  std::vector<DType> dtypes;
  for (const auto name : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    dtypes.push_back(ParseDType(std::string(absl::StripAsciiWhitespace(name))));
    const int width = ByteWidth(dtypes.back());
    if (!IsFloat(dtypes.back()) || width < 2 || width > 4) {
      Fail("only bfloat16, float16 and float32 are quantized, not {}", Name(dtypes.back()));
    }
  }
  return dtypes;
}

class Quantizer {
 public:
  Quantizer(PassContext& context, std::vector<DType> dtypes)
      : context_(context),
        dtypes_(std::move(dtypes)),
        module_(context.module()),
        pair_(*module_.backward),
        forward_(context, context.units()[0]),
        backward_(context, context.units()[1]),
        exact_uses_(FindExactUses(pair_)),
        codec_{ParseDType(context.option<std::string>("format")),
               context.option<bool>("use_scaling")} {}

  void Run() {
    std::vector<Activation> activations = FindActivations();
    Judge(activations);
    for (const Activation& activation : activations) {
      Outcome outcome = activation.refusal;
      const Label label = module_.graph.label(activation.base);
      if (outcome.code.empty()) outcome = Quantize(activation);
      context_.Report(context_.pass(), label, std::move(outcome));
    }
    if (replaced_.empty()) return;
    UpdateSavedList();
    backward_.Sweep([](NodeId) {});  // Brings types up to date with any new strides.
  }

 private:
  // A view that the backward can make again from its operand, which is no larger.
  bool IsRepeatableView(NodeId id) const {
    const Graph& graph = module_.graph;
    if (graph[id].call == nullptr || graph[id].has_recorded_types || graph[id].returns_tuple ||
        graph.num_operands(id) != 1 || !ViewedOperand(graph, id) ||
        !EffectsOf(graph, id).is_pure()) {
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

  std::vector<Activation> FindActivations() const {
    const Graph& graph = module_.graph;
    std::vector<Activation> activations;
    absl::flat_hash_map<ValueId, size_t> indices;
    for (size_t i = 0; i < pair_.saved.size(); ++i) {
      ValueId base = module_.saved_value(i);
      const Type& type = graph.type(base);
      if (!type.is_tensor() || std::ranges::count(dtypes_, type.dtype) == 0) continue;
      SavedView view{i};
      for (; IsRepeatableView(graph.producer(base)); base = graph.operand(view.steps.back(), 0)) {
        view.steps.push_back(graph.producer(base));
      }
      const auto [entry, is_new] = indices.try_emplace(base, activations.size());
      if (is_new) activations.push_back({base});
      activations[entry->second].views.push_back(std::move(view));
    }
    return activations;
  }

  Outcome CheckAlone(const Activation& activation) {
    const Type& type = module_.graph.type(activation.base);
    const double threshold = context_.option<double>("size_in_mb");
    if (type.bytes() == 0 || type.bytes() < threshold * kMegabyte) {
      return Missed("too-small", "it has {:.3g} MB, and size_in_mb is {}", type.bytes() / kMegabyte,
                    threshold);
    }
    if (type.rank() == 0 || type.shape.back() == 1) {
      return Missed("statistic",
                    "it holds one number for each row, whose error the whole row would share");
    }
    if (forward_.facts().storage().IsWrittenAfter(activation.base,
                                                  module_.graph.producer(activation.base))) {
      return Missed("written", "the forward writes to it");
    }
    for (const SavedView& view : activation.views) {
      const ValueId received = pair_.graph.result(pair_.saved[view.index]);
      if (backward_.facts().storage().IsWritten(received))
        return Missed("written", "the backward may write to it");
      if (const NodeId user = exact_uses_[received]) {
        return Missed("needs-precision",
                      "the backward's {}, a call of {}, cannot bear its rounding",
                      DescribeNode(module_, pair_.graph[user].label), TargetOf(pair_.graph[user]));
      }
    }
    return {};
  }

  void Judge(std::vector<Activation>& activations) {
    const Graph& graph = module_.graph;
    Storage& storage = forward_.facts().storage();
    absl::flat_hash_set<ValueId> kept_alive;
    for (const ValueId result : graph.operands(graph.last()) | std::views::take(CountResults())) {
      kept_alive.insert(storage.Root(result));
    }
    for (Activation& activation : activations) {
      activation.refusal = CheckAlone(activation);
      if (!activation.refusal.code.empty()) kept_alive.insert(storage.Root(activation.base));
    }
    if (context_.ignores_cost()) return;
    for (Activation& activation : activations) {
      if (activation.refusal.code.empty() && (storage.IsExternal(activation.base) ||
                                              kept_alive.contains(storage.Root(activation.base)))) {
        activation.refusal = Missed(
            "frees-nothing", "an input, a result or another saved value keeps its storage alive");
      }
    }
  }

  // The forward's and the backward's edits are committed together, or neither is.
  Outcome Quantize(const Activation& activation) {
    std::vector<std::pair<ValueId, NodeId>> stored;
    Outcome outcome = Rewriter::Attempt([&] {
      const Args encoded = Encode(activation.base);
      Args received;
      for (const Arg& part : encoded) {
        const ValueId input =
            backward_.AddInput(forward_.tensor(part), pair_.saved[activation.views[0].index]);
        received.push_back(ToArg(input));
        stored.emplace_back(ToValue(part), pair_.graph.producer(input));
      }
      Restore(activation, received);
      const Type& type = module_.graph.type(activation.base);
      return Applied("fp8", fmt::format("{} is saved as {}", ToString(type), Name(codec_.format)));
    });
    for (Rewriter* rewriter : {&forward_, &backward_}) {
      outcome.applied ? rewriter->Commit(outcome.code) : rewriter->Discard();
    }
    if (!outcome.applied) return outcome;
    for (const SavedView& view : activation.views) replaced_.insert(view.index);
    added_.insert(added_.end(), stored.begin(), stored.end());
    return outcome;
  }

  // Right after the tensor is made, so that it is freed no later than before.
  Args Encode(ValueId base) {
    const Graph& graph = module_.graph;
    const NodeId producer = graph.producer(base);
    NodeId anchor = graph.next(producer);
    while (graph[anchor].kind() == NodeKind::kPlaceholder) anchor = graph.next(anchor);
    forward_.InsertBefore(anchor, producer);
    forward_.Credit(graph.label(base).origin);
    Args encoded = codec_.Encode(forward_, ToArg(base));
    for (const Arg& part : encoded) forward_.Keep(ToValue(part));
    return encoded;
  }

  // Right before its first use, so that only a few are ever wide at once.
  void Restore(const Activation& activation, const Args& received) {
    const Graph& graph = pair_.graph;
    NodeId first_user = graph.last();
    for (const SavedView& view : activation.views) {
      for (const Graph::UseId use : graph.uses(graph.result(pair_.saved[view.index]))) {
        if (graph.Precedes(graph[use].user, first_user)) first_user = graph[use].user;
      }
    }
    backward_.InsertBefore(first_user);
    const Arg base = codec_.Decode(backward_, received, module_.graph.type(activation.base).dtype);
    for (const SavedView& view : activation.views) {
      Arg restored = base;
      for (const NodeId step : std::views::reverse(view.steps)) {
        Args args = module_.graph[step].call->args;
        for (Arg& arg : args) arg.ReplaceRefs([&](Ref) { return restored; });
        restored = backward_.Emit(*module_.graph[step].call->op, std::move(args));
      }
      backward_.ReplaceWithFresh(graph.result(pair_.saved[view.index]), restored);
      backward_.Remove(pair_.saved[view.index]);
    }
  }

  size_t CountResults() const {
    return module_.graph.num_operands(module_.graph.last()) - pair_.saved.size();
  }

  void UpdateSavedList() {
    const Graph& graph = module_.graph;
    std::vector<ValueId> operands;
    std::ranges::copy(graph.operands(graph.last()) | std::views::take(CountResults()),
                      std::back_inserter(operands));
    std::vector<NodeId> receivers;
    const auto save = [&](ValueId value, NodeId receiver) {
      operands.push_back(value);
      receivers.push_back(receiver);
    };
    for (size_t i = 0; i < pair_.saved.size(); ++i) {
      if (!replaced_.contains(i)) save(module_.saved_value(i), pair_.saved[i]);
    }
    for (const auto& [value, receiver] : added_) save(value, receiver);
    forward_.SetOperands(graph.last(), operands);
    pair_.saved = std::move(receivers);
  }

  PassContext& context_;
  std::vector<DType> dtypes_;
  Module& module_;
  Backward& pair_;
  Rewriter forward_, backward_;
  SideTable<ValueId, NodeId> exact_uses_;
  Fp8Codec codec_;
  absl::flat_hash_set<size_t> replaced_;
  std::vector<std::pair<ValueId, NodeId>> added_;
};

void QuantizeActivations(PassContext& context) {
  const Graph& graph = context.module().graph;
  std::vector<DType> dtypes =
      At([] { return "option 'activation_quantization.dtypes'"; },
         [&] { return ParseWideFloats(context.option<std::string>("dtypes")); });
  if (context.module().backward) return Quantizer(context, std::move(dtypes)).Run();
  context.Report(context.pass(), graph[graph.last()].label,
                 Missed("no-backward", "only a training program saves activations"));
}

}  // namespace

Pass MakeActivationQuantization() {
  return {.name = "activation_quantization",
          .summary = "Stores the activations that a training program saves in FP8",
          .stages = {Stage::kPostGrad},
          .numerics = Numerics::kLossy,
          .options = {{"format",
                       "e4m3fn",
                       "The FP8 format",
                       {"e4m3fn", "e5m2", "float8_e4m3fn", "float8_e5m2"}},
                      {"dtypes", "bfloat16,float16,float32",
                       "Tensors of other dtypes stay as they are"},
                      {"use_scaling", true, "Scale each row to the format's range"},
                      {"size_in_mb", 1.0, "Smaller tensors stay as they are"}},
          .run = QuantizeActivations};
}

}  // namespace graphopt
