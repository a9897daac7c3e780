// Rewrites each call that the host does not take into calls that it does: the option `legalize`.
//
//   before:  y = silu(x)          after:  s = sigmoid(x)
//                                         y = mul(x, s)
//
// It tries an op's expansion, then its forms in forms.h, and goes on with the calls that those
// make, backing out of each way that ends at an op which has none.
//
// Legal:    no gradients flow: the graph is for inference, or has its backward.
// Pays:     not by itself.
// Numerics: reassociating.
#include "passes/lower/legalize.h"

#include "analysis/inference.h"
#include "analysis/recorded_types.h"
#include "passes/autodiff/functional_trace.h"
#include "passes/lower/forms.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr std::string_view kName = "legalize_ops";
constexpr Reason kNoLegalForm{
    "no-legal-form", "The op has no decomposition into the allowed ops.",
    "Add the op, or the one that it needs, to the allowed ops; or have a plugin define it."};

// Arithmetic on sizes and its assertions belong to no set of ops, and go with each.
bool IsAboutNumbers(const Op& op) {
  return op.name == "_assert_scalar" ||
         (!op.is_overload() && !op.schema.parameters.empty() &&
          std::ranges::all_of(op.schema.parameters, [](const Parameter& each) {
            return each.kind == Parameter::Kind::kScalar;
          }));
}

bool Takes(const OpSet& ops, const Op& op) {
  return ops.Has(op.schema.target) || IsAboutNumbers(op);
}

bool Takes(const OpSet& ops, const Node& node) {
  if (!node.is_call()) return true;
  if (node.call == nullptr) return ops.Has(node.syntax->target);
  // A known call that is still spelled otherwise is not yet that op.
  const bool is_spelled = node.syntax == nullptr || !node.call->op->is_overload() ||
                          CanonicalTarget(node.kind(), node.syntax->target) ==
                              CanonicalTarget(node.kind(), node.call->op->schema.target);
  return is_spelled ? Takes(ops, *node.call->op) : ops.Has(node.syntax->target);
}

bool StoresInput(const OpSet& ops, const Graph& graph, const Op& op, ValueId target) {
  return ops.allows_storing_inputs() && op.name == "copy_" &&
         !graph[graph.producer(target)].is_call();
}

bool StoresInput(const OpSet& ops, const Graph& graph, NodeId id) {
  return graph[id].call != nullptr && graph.num_operands(id) > 0 &&
         StoresInput(ops, graph, *graph[id].call->op, graph.operand(id, 0));
}

Arg ComputeAndStore(Builder& builder, const Invocation& call) {
  const Args args(call.args().begin(), call.args().end());
  return builder.Emit("copy_", {args.front(), builder.Emit(*call.op().functional, args)});
}

// Stages only the allowed ops.
class Legalizer final : public Builder {
 public:
  Legalizer(Rewriter& rewriter, const OpSet& taken, const Node& root)
      : Builder(rewriter.ops()),
        rewriter_(rewriter),
        taken_(taken),
        mode_(root.mode),
        knows_strides_(!root.has_recorded_types) {}

  const Type& type(Ref ref) const override { return rewriter_.type(ref); }

  Arg Emit(const Op& op, Args args) override {
    const ValueId first = !args.empty() && args[0].is<Ref>() ? ToValue(args[0]) : ValueId();
    if (op.name == "view" && !knows_strides_ &&
        !rewriter_.IsStaged(rewriter_.graph().producer(first)))
      GiveUp("its operand's strides are not known for sure");
    if (Takes(taken_, op) || (first && StoresInput(taken_, rewriter_.graph(), op, first)))
      return rewriter_.Emit(op, std::move(args));
    std::string obstacle;
    if (std::ranges::count(open_, &op) == 0) {
      open_.push_back(&op);
      const std::optional<Arg> results = TryEachWay({op, args, *this, mode_}, obstacle);
      open_.pop_back();
      if (results) return *results;
    }
    if (!obstacle.empty()) throw Declined(kNoLegalForm, obstacle);
    throw Declined(kNoLegalForm, open_.empty() ? "graphopt has no other way to write it"
                                               : fmt::format("it would need {}", op.schema.target));
  }

 private:
  // `obstacle` is that of the first way.
  std::optional<Arg> TryEachWay(const Invocation& call, std::string& obstacle) {
    const Op& op = call.op();
    std::vector<Expansion> ways = {op.normal_form, op.lowering};
    std::ranges::copy(FormTable::BuiltIn().Of(op), std::back_inserter(ways));
    ways.push_back(op.training_form);
    if (op.functional != nullptr && op.name != "copy_") ways.emplace_back(ComputeAndStore);
    for (const Expansion& way : ways) {
      const Rewriter::Checkpoint before = rewriter_.checkpoint();
      try {
        if (way) return way(*this, call);
      } catch (const Error& error) {
        rewriter_.RollBack(before);
        if (obstacle.empty()) obstacle = error.what();
      }
    }
    return std::nullopt;
  }

  Rewriter& rewriter_;
  const OpSet& taken_;
  Mode mode_;
  bool knows_strides_;
  std::vector<const Op*> open_;  // The ops that are being rewritten, outermost first.
};

Outcome Legalize(Rewriter& rewriter, NodeId id, const OpSet& taken) {
  const Graph& graph = rewriter.graph();
  if (Takes(taken, graph[id]) || StoresInput(taken, graph, id)) return {};
  if (graph[id].call == nullptr) return Missed(kNoLegalForm, "graphopt does not know this call");
  Legalizer legalizer(rewriter, taken, graph[id]);
  Args results;
  legalizer.Emit(*graph[id].call->op, rewriter.ArgumentsOf(id)).ForEachLeaf([&](const Arg& leaf) {
    results.push_back(leaf);
  });
  Storage& storage = rewriter.facts().storage();
  for (uint32_t i = 0; i < graph.num_results(id); ++i) {
    const ValueId old_value = graph.result(id, i);
    if (!graph.has_uses(old_value)) continue;
    if (i >= results.size() || !results[i].is<Ref>())
      return Missed(kNoLegalForm, "no other form gives its result {}", i);
    const bool is_new = rewriter.IsStaged(graph.producer(storage.Root(ToValue(results[i]))));
    const bool may_be_view = ViewedOperand(graph, id) && storage.IsWrittenAfter(old_value, id);
    if (is_new && !may_be_view) {
      rewriter.ReplaceWithFresh(old_value, results[i]);
    } else {
      rewriter.Replace(old_value, results[i]);
    }
  }
  rewriter.Remove(id);
  return Applied("other-ops");
}

// Tracing, as for a backward, leaves no writes but those to inputs, and spells autocast out.
void RemoveWritesAndAutocast(PassContext& context, const OpSet& taken) {
  Module& module = context.module();
  Graph& graph = module.graph;
  bool is_needed = false;
  for (const NodeId id : graph.nodes()) {
    const bool writes = !EffectsOf(graph, id).writes.empty();
    is_needed |= graph[id].mode.autocast ||
                 (writes && !Takes(taken, graph[id]) && !StoresInput(taken, graph, id));
  }
  if (!is_needed) return;
  Tape tape(context, "without-writes");
  const std::vector<TracedResult> results = TraceFunctionally(context, tape);
  Syntax output = *graph[graph.last()].syntax;
  Values operands;
  auto next = results.begin();
  output.args.front().ForEachLeaf([&](Arg& leaf) {
    leaf = next++->returned;
    if (!leaf.is<Ref>()) return;
    operands.push_back(ToValue(leaf));
    leaf = Ref{static_cast<uint32_t>(operands.size() - 1)};
  });
  const Label label = graph[graph.last()].label;
  tape.Finish({.syntax = module.pool->Intern(std::move(output)), .label = label}, operands);

  const Cause* unused = module.pool->Intern(Cause{kName, "not-needed"});
  for (const OriginId origin : module.LiveOrigins()) module.origins.NoteRemoval(origin, unused);
  tape.graph().subgraphs = std::move(graph.subgraphs);
  graph = std::move(tape.graph());
  FreezeForInference(module, context.typer().ops());
  context.units().front().facts.Clear();
  ++context.units().front().edits;
  context.Report(context.pass(), label, Applied("without-writes"));
}

void LegalizeAll(PassContext& context) {
  const OpSet taken(context.settings());
  if (taken.empty()) return context.Warn(fmt::format("{} needs the option 'legalize'", kName));
  Module& module = context.module();
  if (!module.backward) {
    const Label output = module.graph[module.graph.last()].label;
    context.Report(context.pass(), output, Rewriter::Attempt([&] {
                     RemoveWritesAndAutocast(context, taken);
                     return Outcome();
                   }));
  }
  ForEachCall({[&](Rewriter& rewriter, NodeId id) { return Legalize(rewriter, id, taken); }})(
      context);
  for (Unit& unit : context.units()) {
    if (unit.edits > 0) ReviewUnreliableTypes(unit.graph, context.typer());
  }
}

}  // namespace

std::optional<std::string> RequireLegal(const Module& module, const OpSet& ops,
                                        const std::deque<Remark>& remarks) {
  absl::flat_hash_map<OriginId, std::string_view> reasons;
  for (const Remark& remark : remarks) {
    if (remark.pass->name == kName && !remark.applied) reasons[remark.node.origin] = remark.message;
  }
  std::map<std::string_view, std::vector<Label>> left;
  std::vector<std::string_view> stored;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      const Node& node = (*graph)[id];
      if (Takes(ops, node)) continue;
      if (StoresInput(ops, *graph, id)) {
        stored.push_back(graph->label(graph->operand(id, 0)).name);
      } else {
        left[node.syntax != nullptr ? std::string_view(node.syntax->target) : TargetOf(node)]
            .push_back(node.label);
      }
    }
  }
  std::string lines;
  for (const auto& [target, labels] : left) {
    const std::string_view reason = reasons[labels.front().origin];
    lines += fmt::format("\n  {}, {} call{}, such as {}{}{}", target, labels.size(),
                         labels.size() == 1 ? "" : "s", DescribeNode(module, labels.front()),
                         reason.empty() ? "" : ": ", reason);
  }
  // The trace's own words are about a backward.
  const std::string_view untraced = reasons[module.graph[module.graph.last()].label.origin];
  if (const size_t node = untraced.find("node '"); node != untraced.npos)
    lines += fmt::format("\nwrites in place stay because of {}", untraced.substr(node));
  if (!left.empty()) Fail("cannot legalize: these ops are not in the list, and stay{}", lines);
  if (stored.empty()) return std::nullopt;
  return fmt::format(
      "aten.copy_.default stays for the {} inputs that the graph updates, such as '{}', since Core "
      "ATen has no op for that",
      stored.size(), stored.front());
}

Pass MakeLegalizeOps() {
  return {.name = std::string(kName),
          .summary = "Rewrites each call into those that the option `legalize` lists",
          .numerics = Numerics::kReassociating,
          .reasons = {kNoLegalForm},
          .sentences = {{"without-writes", "traced again without writes and autocast"},
                        {"not-needed", "no result needs a call for it"}},
          .run = LegalizeAll,
          .is_opt_in = true,
          .enabled_by = std::string(kLegalizeOption),
          .runs_once = true,
          .needs_normal_form = true};
}

}  // namespace graphopt
