// Staging: what a rule calls. Committing is in commit.cc, keep_errors.cc and
// record_origins.cc.
#include "pass/rewriter.h"

#include <algorithm>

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

}  // namespace

std::string Trade::ToString() const {
  return fmt::format("it would turn {} call{} of an estimated {:.1f} us into {} of {:.1f} us",
                     removed.calls, removed.calls == 1 ? "" : "s", removed.seconds * 1e6,
                     added.calls, added.seconds * 1e6);
}

Outcome TunedOff() { return Missed("tuned-off", "the tuning table says never"); }

Rewriter::Rewriter(PassContext& context, Unit& unit)
    : Builder(context.typer().ops()),
      context_(context),
      unit_(unit),
      graph_(unit.graph),
      pool_(*context.module().pool) {}

void Rewriter::Sweep(const std::function<void(NodeId)>& visit) {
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
}

Outcome Rewriter::Attempt(const std::function<Outcome()>& rule) {
  try {
    return rule();
  } catch (const Declined& refusal) {
    return {.code = refusal.code, .message = refusal.what()};
  } catch (const Error& error) {
    return {.code = "not-provable", .message = error.what()};
  }
}

bool Rewriter::Try(const Pass& pass, NodeId root, const std::function<Outcome()>& rule) {
  if (context_.is_spent()) return false;
  InsertBefore(root);
  const Label label = graph_[root].label;
  Outcome outcome = Attempt(rule);
  const bool applied = outcome.applied;
  applied ? Commit({pass.name, outcome.code}) : Discard();
  if (!applied && pass.removes_calls && !outcome.code.empty() && outcome.code != "unprofitable" &&
      outcome.code != "tuned-off") {
    outcome.gain.seconds = EstimateCost(graph_, root, context_.target()).seconds;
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
  // Autocast adds nothing to a join, and on a CPU refuses one of the other 16-bit dtype.
  const auto is_refused = [&](ValueId operand) {
    const DType dtype = graph_.type(operand).dtype;
    return ByteWidth(dtype) < 4 && IsFloat(dtype) && dtype != node.mode.autocast;
  };
  if (node.mode.autocast && (op.name == "cat" || op.name == "stack") &&
      std::ranges::any_of(operands, is_refused)) {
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
  return ToArg(graph_.result(Stage(node, operands, {pool_.Intern(result)}, anchor_)));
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

// A copy with the strides of `like`.
Arg Rewriter::CopyLike(const Arg& value, const Type& like) {
  const std::optional<std::vector<int>> order = DenseOrder(like);
  if (!order) throw Declined("strides-visible", "no copy has the strides of " + ToString(like));
  std::vector<int> back(order->size());
  for (size_t i = 0; i < order->size(); ++i) back[(*order)[i]] = static_cast<int>(i);
  const Arg format = Arg::MemoryFormat("contiguous_format");
  const Arg copy = Emit("clone", {Permute(value, *order), format});
  // Autograd restricts writes to views, so the last step is a copy too.
  return std::ranges::is_sorted(back) ? copy : Emit("clone", {Permute(copy, back)});
}

Args Rewriter::ArgumentsOf(NodeId node) {
  Args args = graph_[node].call->args;
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) { return ToArg(Current(graph_.operand(node, ref.index))); });
  }
  return args;
}

void Rewriter::Replace(ValueId old_value, const Arg& new_value) {
  const ValueId value = ToValue(new_value);
  const Type &was = graph_.type(old_value), &now = graph_.type(value);
  if (&was != &now) {
    const auto change = [&] {
      return fmt::format("{} would become {}", ToString(was), ToString(now));
    };
    Type expected = was;
    expected.requires_grad |= reveals_gradients_ && now.requires_grad;
    if (!SameButForStrides(expected, now)) throw Declined("type-changes", change());
    if (ChangesVisibleStrides(old_value, new_value)) {
      throw Declined("strides-visible", fmt::format("{} would see another layout: {}",
                                                    blame().Observer(old_value), change()));
    }
  }
  replacements_.push_back({old_value, value});
  current_[old_value] = value;
}

void Rewriter::ReplaceNode(NodeId node, const Arg& results) {
  Args values;
  results.ForEachLeaf([&](const Arg& leaf) { values.push_back(leaf); });
  if (results.is_none() && !graph_.is_used(node)) return Remove(node);  // As `setitem` returns.
  if (values.size() != graph_.num_results(node) || !std::ranges::all_of(values, &Arg::is<Ref>))
    GiveUp("its results are not all known tensors");
  for (uint32_t i = 0; i < values.size(); ++i) Replace(graph_.result(node, i), values[i]);
  Remove(node);
}

void Rewriter::ExpandNode(NodeId node, const Expansion& expansion) {
  const Args args = ArgumentsOf(node);
  Arg results = expansion(*this, {*graph_[node].call->op, args, *this, graph_[node].mode});
  // A fresh result that may be written must not become a view as far as autograd knows.
  const NodeId last = results.is<Ref>() ? graph_.producer(ToValue(results)) : NodeId();
  if (last && IsStaged(last) && OpName(graph_, last) == "reshape" &&
      graph_.type(graph_.operand(last, 0)).is_contiguous() &&
      EffectsOf(graph_, node).aliases.empty() &&
      (facts().storage().IsWritten(graph_.result(node)) ||
       facts().storage().Escapes(graph_.result(node)))) {
    results = Emit("_unsafe_view", ArgumentsOf(last));
  }
  ReplaceNode(node, results);
}

bool Rewriter::ChangesVisibleStrides(ValueId old_value, const Arg& new_value) {
  const Type &was = graph_.type(old_value), &now = type(new_value.get<Ref>());
  return &was != &now && was.shape == now.shape && !SameStrides(was, now) &&
         facts().visible_strides()[old_value];
}

void Rewriter::ReplaceWithFresh(ValueId old_value, const Arg& new_value) {
  const bool needs_copy = ChangesVisibleStrides(old_value, new_value);
  Replace(old_value, needs_copy ? CopyLike(new_value, graph_.type(old_value)) : new_value);
}

void Rewriter::ReplaceWithShared(ValueId old_value, const Arg& new_value) {
  const size_t before = staged_.size();
  if (facts().storage().CanShare(old_value, ToValue(new_value))) {
    ReplaceWithFresh(old_value, new_value);
  } else {
    Replace(old_value, CopyLike(new_value, graph_.type(old_value)));
  }
  StandsFor(old_value, ToValue(new_value));
  for (size_t i = before; i < staged_.size(); ++i) {
    StandsFor(old_value, graph_.result(staged_[i]));
  }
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
  const Ruling ruling = context_.referee().Judge(context_.pass().name, graph_, anchor_);
  if (ruling == Ruling::kAlways) return std::nullopt;
  if (ruling == Ruling::kNever) return TunedOff();
  const Trade trade = Estimate();
  if (trade.pays()) return std::nullopt;
  return Outcome{.code = "unprofitable", .message = trade.ToString()};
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
