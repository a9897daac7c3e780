// Staging: what a rule calls. The checks are in legality.cc and keep_errors.cc, and committing is
// in commit.cc and record_origins.cc.
#include "rewrite/rewriter.h"

#include <algorithm>

#include "ops/rules.h"

namespace graphopt {
namespace {

// A rule that keeps matching its own output is cut off after about this many generations.
constexpr size_t kRevisitsPerNode = 16;

void WrapAxes(Call& call, const Scope& scope) {
  const Invocation invocation(*call.op, call.args, scope, {});
  for (size_t i = 0; i < call.args.size(); ++i) {
    const Parameter& parameter = call.op->schema.parameters[i];
    if (!parameter.is_axis()) continue;
    call.args[i].ForEachLeaf([&](Arg& leaf) {
      if (!leaf.is<Size>() || !SurelyLessEqual(leaf.get<Size>(), -1)) return;
      leaf = WrapAxis(leaf.get<Size>().constant(), invocation.AxisRank(parameter.name));
    });
  }
}

// The forward may have changed the strides of a saved value's axes of length one, and with them
// the layout that the backward's kernels choose. Returns the placeholders that have followed.
Values FollowSavedLayouts(Module& module, Graph& graph) {
  Values followers;
  if (!module.backward || &graph != &module.backward->graph) return followers;
  for (size_t i = 0; i < module.backward->saved.size(); ++i) {
    const ValueId received = graph.result(module.backward->saved[i]);
    const Type &was = graph.type(received), &now = module.graph.type(module.saved_value(i));
    if (&was == &now || !SameButForStrides(was, now) || !SameStrides(was, now) ||
        SuggestsChannelsLast(was) == SuggestsChannelsLast(now))
      continue;
    graph.set_type(received, &now);
    followers.push_back(received);
  }
  return followers;
}

}  // namespace

std::string CostChange::ToString() const {
  return fmt::format("it would turn {} call{} of an estimated {:.1f} us into {} of {:.1f} us",
                     removed.calls, removed.calls == 1 ? "" : "s", removed.seconds * 1e6,
                     added.calls, added.seconds * 1e6);
}

Outcome TunedOff() { return Missed(kTunedOff, "the tuning table says never"); }

Rewriter::Rewriter(PassContext& context, Unit& unit)
    : Builder(context.typer().ops()),
      context_(context),
      unit_(unit),
      graph_(unit.graph),
      pool_(*context.module().pool) {}

void Rewriter::Sweep(const std::function<void(NodeId)>& visit) {
  for (const ValueId value : FollowSavedLayouts(context_.module(), graph_)) MarkUsersStale(value);
  for (NodeId id = graph_.first(); id; id = graph_.next(id)) {
    context_.ThrowIfCancelled();
    unvisited_.clear();
    if (is_stale_[id]) Refresh(id);
    if (!graph_.is_erased(id)) visit(id);
    const size_t budget = (1 + unvisited_.size()) * kRevisitsPerNode - 1;
    for (size_t i = 0; i < unvisited_.size(); ++i) {
      const NodeId next = unvisited_[i];
      Refresh(next);
      if (i < budget && !graph_.is_erased(next)) visit(next);
    }
  }
  if (std::exchange(has_stale_behind_, false)) Sweep([](NodeId) {});
}

Outcome Rewriter::Attempt(const std::function<Outcome()>& rule) {
  try {
    return rule();
  } catch (const Declined& refusal) {
    return {.code = refusal.code, .message = refusal.what()};
  } catch (const Error& error) {
    return Missed(kNotProvable, "{}", error.what());
  }
}

bool Rewriter::Try(const Pass& pass, NodeId root, const std::function<Outcome()>& rule) {
  if (context_.is_spent()) return false;
  InsertBefore(root);
  const Label label = graph_[root].label;
  Outcome outcome = Attempt(rule);
  if (!outcome.applied && outcome.code.empty()) {  // The rule is not about this node.
    Discard();
    return false;
  }
  if (outcome.applied) outcome = CheckReliance(root).value_or(std::move(outcome));
  const bool applied = outcome.applied;
  applied ? Commit({pass.name, outcome.code}) : Discard();
  if (!applied && pass.removes_calls && outcome.code != kUnprofitable.code &&
      outcome.code != kTunedOff.code) {
    outcome.gain.seconds = EagerBackend(context_.target()).Price(graph_, root).seconds;
  }
  context_.Report(pass, label, std::move(outcome));
  return applied;
}

void Rewriter::InsertBefore(NodeId anchor, NodeId like) {
  anchor_ = anchor;
  template_.mode = graph_[like].mode;
  template_.label.location = graph_[like].label.location;
}

// Wraps axes, turns integer operands into size expressions, and numbers the rest in order.
Values Rewriter::Canonicalize(Call& call) {
  const auto can_compute = [&](const Size& size) {
    return size.is_constant() || facts().input_symbols().CanCompute(size);
  };
  for (size_t i = 0; i < call.args.size(); ++i) {
    call.args[i].ForEachLeaf([&](Arg& leaf) {
      if (leaf.is<Size>() && !can_compute(leaf.get<Size>())) {
        GiveUp("the size {} cannot be computed from the graph's inputs", leaf.get<Size>());
      }
      if (!leaf.is<Ref>()) return;
      const std::optional<Size>& value = type(leaf.get<Ref>()).value;
      if (value && can_compute(*value)) leaf = *value;
    });
  }
  WrapAxes(call, *this);
  Values operands;
  for (Arg& arg : call.args) {
    arg.ReplaceRefs([&](Ref ref) {
      operands.push_back({ref.index});
      return Ref{static_cast<uint32_t>(operands.size() - 1)};
    });
  }
  return operands;
}

Arg Rewriter::Emit(const Op& op, Args args) {
  Call call{&op, std::move(args)};
  const Values operands = Canonicalize(call);
  Node node = template_;
  node.call = pool_.Intern(std::move(call));
  node.returns_tuple = op.schema.returns_tuple;
  // Autocast adds nothing to a concat, and on a CPU refuses one of the other 16-bit dtype.
  const auto is_refused = [&](ValueId operand) {
    const DType dtype = graph_.type(operand).dtype;
    return ByteWidth(dtype) < 4 && IsFloat(dtype) && dtype != node.mode.autocast;
  };
  if (node.mode.autocast && op.is(Trait::kConcat) && std::ranges::any_of(operands, is_refused)) {
    node.mode.autocast.reset();
  }
  const Typing& typing = context_.typer().Infer(node.call, node.mode, TypesOf(graph_, operands));
  if (!typing.undecided.empty()) throw Undecided(typing.undecided);
  const NodeId id = Stage(node, operands, typing.results, anchor_);
  if (!node.returns_tuple) return ToArg(graph_.result(id));
  Compound results{Compound::Kind::kList};
  std::ranges::transform(graph_.results(id), std::back_inserter(results.items), ToArg);
  return results;
}

Arg Rewriter::EmitWithType(const Op& op, Args args, const Type& result) {
  Call call{&op, std::move(args)};
  const Values operands = Canonicalize(call);
  Node node = template_;
  node.call = pool_.Intern(std::move(call));
  node.has_recorded_types = true;
  const NodeId id = Stage(node, operands, {pool_.Intern(result)}, anchor_);
  ReviewRecordedTypes(id);
  return ToArg(graph_.result(id));
}

NodeId Rewriter::Repeat(const Graph& home, NodeId node, const Values& operands) {
  Node repeated = home[node];
  repeated.label = {.location = repeated.label.location};
  return Stage(repeated, operands, TypesOf(home, home.results(node)), anchor_);
}

Arg Rewriter::EmitUnknown(Syntax syntax, const Results& results, bool returns_tuple) {
  Values operands;
  const auto number = [&](Ref ref) {
    operands.push_back({ref.index});
    return Ref{static_cast<uint32_t>(operands.size() - 1)};
  };
  for (Arg& arg : syntax.args) arg.ReplaceRefs(number);
  for (auto& [keyword, arg] : syntax.kwargs) arg.ReplaceRefs(number);
  syntax.effects.emplace();
  Node node = template_;
  node.syntax = pool_.Intern(std::move(syntax));
  node.returns_tuple = returns_tuple;
  node.has_recorded_types = true;
  Types types;
  for (const Type& type : results) types.push_back(pool_.Intern(type));
  const NodeId id = Stage(node, operands, types, anchor_);
  return returns_tuple ? Arg::List(graph_.results(id) | std::views::transform(ToArg))
                       : ToArg(graph_.result(id));
}

NodeId Rewriter::Stage(Node node, const Values& operands, const Types& results, NodeId anchor) {
  const NodeId id = graph_.Insert(node, operands, results, anchor);
  staged_.push_back(id);
  facts().OnStage(id);
  return id;
}

ValueId Rewriter::AddInput(const Type& type, NodeId anchor) {
  const Node node{.syntax = pool_.Intern(Syntax{.kind = NodeKind::kPlaceholder})};
  return graph_.result(Stage(node, {}, {pool_.Intern(type)}, anchor));
}

ValueId Rewriter::AddConstant(const Type& type, Args elements) {
  Node node = template_;
  node.mode = {};
  node.syntax = pool_.Intern(Syntax{.kind = NodeKind::kGetAttr,
                                    .target = fmt::format("constant_{}", graph_.id_limit()),
                                    .value = std::move(elements)});
  return graph_.result(Stage(node, {}, {pool_.Intern(type)}, anchor_));
}

Args Rewriter::ArgumentsOf(NodeId node) {
  Args args = graph_[node].call->args;
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) { return ToArg(Current(graph_.operand(node, ref.index))); });
  }
  return args;
}

void Rewriter::ReplaceNode(NodeId node, const Arg& results) {
  Args values;
  results.ForEachLeaf([&](const Arg& leaf) { values.push_back(leaf); });
  if (results.is_none() && !graph_.is_used(node)) return Remove(node);  // As `setitem` returns.
  if (values.size() != graph_.num_results(node) || !std::ranges::all_of(values, &Arg::is<Ref>))
    GiveUp("its results are not all known tensors");
  for (uint32_t i = 0; i < values.size(); ++i) ReplaceUses(graph_.result(node, i), values[i]);
  Remove(node);
}

void Rewriter::ExpandNode(NodeId node, const Expansion& expansion) {
  const Args args = ArgumentsOf(node);
  const Arg results = expansion(*this, {*graph_[node].call->op, args, *this, graph_[node].mode});
  ReplaceNode(node, results.is<Ref>() ? AsOwnTensor(graph_.result(node), results) : results);
}

bool Rewriter::Respell(NodeId node) {
  if (graph_[node].syntax == nullptr) return false;
  const std::vector<Condition> conditions = WrapperConditionsOf(node);
  if (!CanAssert(conditions)) return false;
  Call call{graph_[node].call->op, ArgumentsOf(node)};
  const Values operands = Canonicalize(call);
  const Call* canonical = pool_.Intern(std::move(call));
  for (const Condition& condition : conditions) Assert(condition, node);
  const Syntax* written = std::exchange(graph_[node].syntax, nullptr);
  const bool is_new = std::exchange(graph_[node].call, canonical) != canonical;
  if (!std::ranges::equal(operands, graph_.operands(node))) graph_.SetOperands(node, operands);
  if (!is_new && written->target == canonical->op->schema.target) {
    const Syntax spelled = Spell(*canonical);
    if (written->args == spelled.args && written->kwargs == spelled.kwargs) return false;
  }
  respelled_ = node;
  Credit(graph_[node].label.origin);
  return true;
}

void Rewriter::SetOperands(NodeId node, absl::Span<const ValueId> operands) {
  graph_.SetOperands(node, operands);
  facts().Clear();
  ++unit_.edits;
}

void Rewriter::Reorder(absl::Span<const NodeId> order) {
  graph_.Reorder(order);
  facts().Clear();
}

std::optional<Outcome> Rewriter::RefuseIfUnprofitable() {
  const Policy policy = context_.policies().Judge(context_.pass().name, graph_, anchor_);
  if (policy == Policy::kAlways) return std::nullopt;
  if (policy == Policy::kNever) return TunedOff();
  const CostChange change = Estimate();
  if (change.pays()) return std::nullopt;
  return Missed(kUnprofitable, "{}", change.ToString());
}

std::function<void(PassContext&)> ForEachCall(std::vector<Rule> rules) {
  return [rules = std::move(rules)](PassContext& context) {
    for (Unit& unit : context.units()) {
      Rewriter rewriter(context, unit);
      rewriter.Sweep([&](NodeId id) {
        if (!unit.graph[id].is_call()) return;
        for (const Rule& rule : rules) {
          const auto apply = [&] { return rule(rewriter, id); };
          if (rewriter.Try(context.pass(), id, std::ref(apply))) return;
        }
      });
    }
  };
}

}  // namespace graphopt
