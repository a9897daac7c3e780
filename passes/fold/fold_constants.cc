// Replaces what depends on frozen weights alone with a new weight.
//
//   before:  graph(x, u @parameter, v @parameter)      after:  graph(x, t @parameter)
//              t = permute(cat([u, v]), [1, 0])                  y = mm(x, t)
//              y = mm(x, t)
//
// Legal:    nothing trains or writes the weights, and nothing writes or returns the result.
// Pays:     the calls run once. A view stays if its copy would store a weight twice, as with a tied
//           table, or would outgrow it, as with `expand`.
// Numerics: reassociating, since the evaluator may round otherwise than PyTorch's kernels.
#include "passes/fold/fold_constants.h"

#include "analysis/node_call.h"
#include "eval/binding.h"
#include "eval/constant_evaluator.h"
#include "formats/names.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// FNV-1a, which unlike Abseil's hash is the same in each process.
uint32_t Mix(uint32_t hash, std::string_view text) {
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 16777619;
  return hash;
}

std::vector<NodeId> ListNodes(const Graph& graph) {
  std::vector<NodeId> nodes;
  for (const NodeId id : graph.nodes()) nodes.push_back(id);
  return nodes;
}

class Folder {
 public:
  Folder(PassContext& context, StoredTensors weights, TensorStreams& folded)
      : context_(context),
        module_(context.module()),
        unit_(context.units().front()),
        graph_(unit_.graph),
        rewriter_(context, unit_),
        folded_(folded) {
    NameNewNodes(module_);  // Data are bound by name, and a new pack has none yet.
    BindPacks(graph_, weights);
    for (const NodeId id : graph_.nodes()) {
      if (IsWeight(graph_, id)) keys_.insert(KeyOf(graph_[id]));
    }
    evaluator_ =
        std::make_shared<ConstantEvaluator>(context.typer().ops(), module_, std::move(weights));
  }

  void Run() {
    if (module_.backward) NoteGradients();
    const std::vector<NodeId> nodes = ListNodes(graph_);
    for (const NodeId id : nodes) Study(id);
    for (const NodeId id : nodes) NoteDemand(id);
    // From the end, so that what only constants use is gone before it is visited.
    for (const NodeId id : std::views::reverse(nodes)) {
      if (graph_.is_erased(id) || !constants_[id].is_known) continue;
      rewriter_.Try(context_.pass(), id,
                    [&] { return graph_[id].is_call() ? Fold(id) : Outcome(); });
    }
    for (const NodeId id : nodes) {
      if (graph_.is_erased(id) || !IsWeight(graph_, id) || graph_.is_used(id)) continue;
      rewriter_.Try(context_.pass(), id, [&] { return Drop(id); });
    }
    rewriter_.Sweep([](NodeId) {});  // A new weight is contiguous, which a view need not have been.
    if (module_.backward) ReturnGradients();
  }

 private:
  struct Constant {
    bool is_known = false;
    NodeId source;  // The first weight that goes into it.
    uint32_t hash = 0;
    ValueId viewed;  // Where its chain of views starts.
  };

  void NoteGradients() {
    const Graph& backward = module_.backward->graph;
    const Args& gradients = backward[backward.last()].syntax->args.front().items();
    for (auto next = gradients.begin(); const NodeId id : Placeholders(graph_))
      gradients_[id] = *next++;
    Storage& storage = context_.units()[1].facts.storage();
    backward_writes_ = std::ranges::any_of(
        module_.backward->saved, [&](NodeId id) { return storage.IsWritten(backward.result(id)); });
  }

  // The backward returns one entry for each input.
  void ReturnGradients() {
    Args gradients;
    for (const NodeId id : Placeholders(graph_)) gradients.push_back(gradients_[id]);
    Graph& backward = module_.backward->graph;
    backward[backward.last()].syntax =
        module_.pool->Intern(Syntax{.kind = NodeKind::kOutput, .args = {Arg::List(gradients)}});
  }

  void Study(NodeId id) {
    if (!unit_.facts.constants()[id] || !gradients_[id].is_none()) return;
    const Node& node = graph_[id];
    const bool is_weight = node.kind() == NodeKind::kPlaceholder;
    if (is_weight && backward_writes_ && unit_.facts.storage().Escapes(graph_.result(id))) return;
    Constant constant{.is_known = true, .source = is_weight ? id : NodeId()};
    constant.hash = Mix(2166136261, is_weight ? KeyOf(node) : std::string(TargetOf(node)));
    for (const ValueId operand : graph_.operands(id)) {
      const Constant own = constants_[graph_.producer(operand)];
      if (!own.is_known) return;
      if (!constant.source) constant.source = own.source;
      constant.hash =
          Mix(constant.hash, fmt::format("{} {}", own.hash, ToString(graph_.type(operand))));
    }
    if (const ValueId operand = ViewedOperand(graph_, id)) constant.viewed = BaseOf(operand);
    context_.Report(context_.pass(), node.label, Rewriter::Attempt([&] {
                      evaluator_->Admit(id);
                      constants_[id] = constant;
                      return Outcome();
                    }));
  }

  ValueId BaseOf(ValueId value) {
    const ValueId viewed = constants_[graph_.producer(value)].viewed;
    return viewed ? viewed : value;
  }

  void NoteDemand(NodeId id) {
    if (!constants_[id].is_known) return;
    for (const ValueId result : graph_.results(id)) {
      bool is_needed = false;
      for (const Graph::UseId use : graph_.uses(result))
        is_needed |= !constants_[graph_[use].user].is_known;
      if (is_needed) demands_[BaseOf(result)] += graph_.type(result).bytes();
    }
  }

  // The hash keeps the weights of one optimization from passing for those of another.
  std::string FreshKey(ValueId value) {
    const Constant constant = constants_[graph_.producer(value)];
    const std::string stem = constant.source ? KeyOf(graph_[constant.source]) : "constant";
    for (uint32_t hash = Mix(constant.hash, ToString(graph_.type(value)));; hash = Mix(hash, "+")) {
      std::string key = fmt::format("{}_folded_{:06x}", stem, hash >> 8);
      if (keys_.insert(key).second) return key;
    }
  }

  Outcome Fold(NodeId id) {
    const ValueId base = constants_[id].viewed;
    // A file is no place for what `zeros` or `arange` makes as fast as it could be read.
    const NodeId maker = base ? graph_.producer(base) : id;
    if (!graph_.is_used(id) || (graph_[maker].is_call() && graph_.num_operands(maker) == 0))
      return {};
    if (base && demands_[base] > graph_.type(base).bytes())
      return Missed(kUnprofitable, "the view stays, since its copy would store a tensor twice");
    TensorStreams made;
    for (const ValueId result : graph_.results(id)) {
      if (!graph_.has_uses(result)) continue;
      if (const NodeId observer = unit_.facts.storage().OffsetObserver(result))
        return Missed(kCopyObservable, "{} may see its storage", rewriter_.blame().Call(observer));
      Type type = graph_.type(result);
      if (!unit_.facts.visible_strides()[result] || !DenseOrder(type))
        type.strides = ContiguousStrides(type.shape);
      const NodeId source = constants_[id].source;
      const Syntax syntax{.kind = NodeKind::kPlaceholder,
                          .target = FreshKey(result),
                          .role = source ? graph_[source].syntax->role : Role::kBuffer};
      const ValueId weight = rewriter_.AddInput(type, graph_.first());
      graph_[graph_.producer(weight)].syntax = module_.pool->Intern(syntax);
      rewriter_.ReplaceUses(result, ToArg(weight));
      made[syntax.target] = {type.dtype, ToDims(type.shape),
                             [evaluator = evaluator_, result](const ByteSink& sink) {
                               evaluator->Write(result, sink);
                             }};
    }
    rewriter_.Remove(id);
    folded_.merge(made);
    return Applied("constant");
  }

  Outcome Drop(NodeId id) {
    if (!gradients_[id].is_none() || !graph_.type(graph_.result(id)).numel().is_constant())
      return {};
    rewriter_.Remove(id);
    return Applied("unused-weight");
  }

  PassContext& context_;
  Module& module_;
  Unit& unit_;
  Graph& graph_;
  Rewriter rewriter_;
  TensorStreams& folded_;
  std::shared_ptr<ConstantEvaluator> evaluator_;
  SideTable<NodeId, Constant> constants_;
  SideTable<ValueId, double> demands_;  // The bytes of it and of its views that other calls read.
  SideTable<NodeId, Arg> gradients_;
  bool backward_writes_ = false;
  absl::flat_hash_set<std::string> keys_;
};

}  // namespace

Pass MakeFoldConstants(const StoredTensors& weights, TensorStreams& folded) {
  return {.name = "fold_constants",
          .summary = "Replaces what depends on frozen weights alone with a new weight",
          .numerics = Numerics::kReassociating,
          .sentences = {{"constant", "computed once, and stored among the weights"}},
          .run = [&](PassContext& context) { Folder(context, weights, folded).Run(); },
          .is_opt_in = true,
          .runs_once = true,
          .needs_normal_form = true};
}

}  // namespace graphopt
