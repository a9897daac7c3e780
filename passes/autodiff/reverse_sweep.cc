#include "passes/autodiff/reverse_sweep.h"

#include <algorithm>

#include "passes/autodiff/backward_builder.h"

namespace graphopt {
namespace {

// Undoes what an op did to its operand unasked: broadcasting, promotion, and a move of a 0-d one.
Arg FitTo(const Type& operand, Term gradient) {
  const Shape& shape = gradient.type().shape;
  const int added = static_cast<int>(shape.size()) - operand.rank();
  std::vector<int> axes;
  for (int axis = 0; added >= 0 && axis < std::ssize(shape); ++axis) {
    if (axis < added || (operand.shape[axis - added] == 1 && shape[axis] != 1))
      axes.push_back(axis);
  }
  if (!axes.empty())
    gradient = gradient.Call("sum.dim_IntList", Arg::List(axes), std::ssize(axes) > added);
  if (gradient.type().rank() != operand.rank()) gradient = gradient.Reshape(operand.shape);
  if (!MayBeEqual(gradient.type().shape, operand.shape)) {
    GiveUp("the gradient of {} would be {}", ToString(operand), ToString(gradient.type()));
  }
  if (gradient.type().device == operand.device) return gradient.Cast(operand.dtype);
  return gradient.Call("_to_copy", operand.dtype, Arg(),
                       Named{Named::Kind::kDevice, operand.device});
}

// An output node that returns `items` as a list. Their Refs are values, which join `operands`.
Node Returning(Args items, Label label, Pool& pool, Values& operands) {
  for (Arg& item : items) {
    item.ReplaceRefs([&](Ref ref) {
      operands.push_back({ref.index});
      return Ref{static_cast<uint32_t>(operands.size() - 1)};
    });
  }
  return {.syntax = pool.Intern(Syntax{.kind = NodeKind::kOutput, .args = {Arg::List(items)}}),
          .label = label};
}

class Sweep {
 public:
  Sweep(PassContext& context, Tape& forward)
      : module_(context.module()),
        forward_(forward),
        graph_(forward.graph()),
        builder_(context, forward) {}

  Backward Run(const std::vector<TracedResult>& results) {
    Backward backward;
    for (const TracedResult& result : results)
      backward.tangents.push_back(Seed(result.with_history));
    if (graph_[graph_.first()].kind() == NodeKind::kPlaceholder &&
        std::ranges::count(backward.tangents, NodeId()) == std::ssize(results)) {
      Fail(
          "cannot differentiate the graph: no result depends, outside no_grad, on a placeholder "
          "whose type has requires_grad");
    }
    for (const NodeId id : graph_.nodes_reversed()) {
      const auto is_reached = [&](ValueId value) { return is_reached_[value]; };
      if (graph_[id].call == nullptr || std::ranges::none_of(graph_.results(id), is_reached))
        continue;
      At([&] { return Describe(id); }, [&] { PullBack(id); });
    }
    FinishBackward();
    backward.graph = std::move(builder_.backward().graph());
    FinishForward(results, backward);
    return backward;
  }

 private:
  std::string Describe(NodeId id) const {
    return fmt::format("cannot differentiate {}, a call of {}",
                       DescribeNode(module_, module_.InInput(graph_[id].label)),
                       TargetOf(graph_[id]));
  }

  NodeId Seed(ValueId result) {
    if (!result) return {};
    builder_.Differentiating(graph_.producer(result));
    const ValueId tangent = builder_.AddTangent(result);
    Accumulate(result, BackwardBuilder::FromBackward(tangent));
    return builder_.backward().graph().producer(tangent);
  }

  // A value that is reached with None alone has a gradient of zeros, where others have none.
  void Accumulate(ValueId value, const Arg& gradient) {
    is_reached_[value] = true;
    if (gradient.is_none()) return;
    const Arg fitted = FitTo(graph_.type(value), {builder_, gradient});
    Arg& sum = sums_[value];
    sum = sum.is_none() ? fitted : Term(builder_, sum) + fitted;
  }

  void PullBack(NodeId id) {
    builder_.Differentiating(id);
    if (const ValueId predecessor = forward_.PredecessorOf(graph_.result(id))) {
      return Accumulate(predecessor, Arg(sums_[graph_.result(id)]));
    }
    const Call& call = *graph_[id].call;
    const auto operand_of = [&](const Arg& leaf) {
      const ValueId value = leaf.is<Ref>() ? graph_.operand(id, leaf.get<Ref>().index) : ValueId();
      return value && forward_.NeedsGradient(value) ? value : ValueId();
    };
    Args args = call.args, results, gradients;
    std::vector<bool> is_wanted(args.size());
    for (size_t i = 0; i < args.size(); ++i) {
      call.args[i].ForEachLeaf([&](const Arg& leaf) {
        if (operand_of(leaf) && call.op->PassesGradientTo(i)) is_wanted[i] = true;
      });
      args[i].ReplaceRefs(
          [&](Ref ref) { return BackwardBuilder::FromForward(graph_.operand(id, ref.index)); });
    }
    for (const ValueId result : graph_.results(id)) {
      results.push_back(BackwardBuilder::FromForward(result));
      gradients.push_back(sums_[result]);
    }
    const bool is_zero = std::ranges::all_of(gradients, &Arg::is_none);
    const Pullback pullback({*call.op, args, builder_, {}}, builder_, results, gradients,
                            is_wanted);

    // Hands out a rule's answer, which is None or has one gradient for each leaf of the argument.
    const auto distribute = [&](std::string_view name, const Arg& answer) {
      if (!pullback.Wants(name)) return;
      const int parameter = call.op->schema.Find(name);
      size_t index = 0;
      call.args[parameter].ForEachLeaf([&](const Arg& leaf) {
        const Arg& gradient = answer.is_sequence() ? answer.items()[index++] : answer;
        if (answer.is_sequence()) builder_.CreditSibling(id, answer, index - 1);
        if (const ValueId operand = operand_of(leaf)) Accumulate(operand, gradient);
      });
      is_wanted[parameter] = false;
    };
    for (const auto& [names, rule] : call.op->derivatives) {
      if (std::ranges::none_of(names,
                               [&](const std::string& name) { return pullback.Wants(name); }))
        continue;
      const Arg answer = is_zero ? Arg() : rule(pullback);
      for (size_t i = 0; i < names.size(); ++i) {
        distribute(names[i], names.size() > 1 && !answer.is_none() ? answer.items()[i] : answer);
      }
    }
    for (size_t i = 0; i < is_wanted.size(); ++i) {
      if (is_wanted[i])
        GiveUp("its '{}' has no derivative rule", call.op->schema.parameters[i].name);
    }
  }

  void FinishBackward() {
    Args gradients;
    for (NodeId id = graph_.first(); graph_[id].kind() == NodeKind::kPlaceholder;
         id = graph_.next(id)) {
      const ValueId input = graph_.result(id);
      Arg gradient = sums_[input];
      if (gradient.is_none() && is_reached_[input]) {
        builder_.Differentiating(id);
        gradient = ZerosLike(builder_, graph_.type(input));
      }
      gradients.push_back(gradient.is_none() ? Arg()
                                             : ToArg(builder_.InBackward(gradient.get<Ref>())));
    }
    Values operands;
    const Node output =
        Returning(gradients, module_.graph[module_.graph.last()].label, *module_.pool, operands);
    builder_.backward().Finish(output, operands);
  }

  void FinishForward(const std::vector<TracedResult>& results, Backward& backward) {
    Args returned;
    std::ranges::transform(results, std::back_inserter(returned), &TracedResult::returned);
    Values operands;
    const Node output =
        Returning(returned, module_.graph[module_.graph.last()].label, *module_.pool, operands);
    for (const auto& [sent, received] : builder_.saved()) {
      const NodeId receiver = backward.graph.producer(received);
      if (!backward.graph.is_used(receiver) && backward.graph.type(received).is_tensor()) {
        backward.graph.Erase(receiver);
        continue;
      }
      operands.push_back(sent);
      backward.saved.push_back(receiver);
    }
    forward_.Finish(output, operands);
  }

  Module& module_;
  Tape& forward_;
  const Graph& graph_;
  BackwardBuilder builder_;
  SideTable<ValueId, bool> is_reached_;
  SideTable<ValueId, Arg> sums_;
};

}  // namespace

Backward SweepInReverse(PassContext& context, Tape& forward,
                        const std::vector<TracedResult>& results) {
  return Sweep(context, forward).Run(results);
}

}  // namespace graphopt
