#include "passes/autodiff/functional_trace.h"

#include <algorithm>

#include "passes/autodiff/tensor_objects.h"

namespace graphopt {
namespace {

class Tracer {
 public:
  Tracer(PassContext& context, Tape& tape)
      : module_(context.module()),
        graph_(module_.graph),
        facts_(context.units().front().facts),
        typer_(context.typer()),
        tape_(tape),
        objects_(tape, *module_.pool) {}

  std::vector<TracedResult> Run() {
    for (NodeId id = graph_.first(); id != graph_.last(); id = graph_.next(id)) {
      const Node& node = graph_[id];
      tape_.Attribute(node.label);
      At([&] { return Describe(node); }, [&] { node.is_call() ? TraceCall(id) : TraceInput(id); });
    }
    const Node& output = graph_[graph_.last()];
    tape_.Attribute(output.label);
    std::vector<TracedResult> results;
    Arg::List(WithObjects(graph_.last(), output.syntax->args)).ForEachLeaf([&](const Arg& leaf) {
      const ValueId value = leaf.is<Ref>() ? objects_.Read(leaf) : ValueId();
      results.push_back({leaf, value && tape_.NeedsGradient(value) ? value : ValueId()});
    });
    objects_.StoreWrittenInputs();
    for (TracedResult& result : results) {
      if (result.returned.is<Ref>()) result.returned = ToArg(objects_.Read(result.returned));
    }
    return results;
  }

 private:
  std::string Describe(const Node& node) const {
    const std::string call = node.is_call() ? fmt::format(", a call of {}", TargetOf(node)) : "";
    return fmt::format("cannot differentiate {}{}",
                       DescribeNode(module_, module_.InInput(node.label)), call);
  }

  Args WithObjects(NodeId id, Args args) {
    for (Arg& arg : args) {
      arg.ReplaceRefs([&](Ref ref) { return objects_of_[graph_.operand(id, ref.index)]; });
    }
    return args;
  }

  void TraceInput(NodeId id) {
    const Node& node = graph_[id];
    if (node.returns_tuple) GiveUp("it is a tuple");
    const Type& type = graph_.type(graph_.result(id));
    const bool is_attribute = node.kind() == NodeKind::kGetAttr;
    if (is_attribute && type.requires_grad) GiveUp("only a placeholder can get a gradient");
    const ValueId value = is_attribute ? tape_.graph().result(tape_.Copy(node, {}, {&type}))
                                       : tape_.AddInput(node, type);
    if (type.requires_grad) tape_.RequireGradient(value);
    const Arg& object = objects_of_[graph_.result(id)] = objects_.AddInput(value);
    if (!node.syntax->alias_group.empty()) objects_.Pin(object);
  }

  // The tape may know a type that the graph does not, such as that of a GPU's attention.
  Types OperandTypes(NodeId id) {
    Types operands;
    for (const ValueId operand : graph_.operands(id)) {
      const Arg object = objects_of_[operand];
      operands.push_back(object.is<Ref>() ? &objects_.type(object.get<Ref>())
                                          : &graph_.type(operand));
    }
    return operands;
  }

  const Call* BindAgain(NodeId id) {
    const Call* call = typer_.Bind(graph_[id].syntax, OperandTypes(id));
    return call != nullptr && !call->op->schema.returns_tuple ? call : nullptr;
  }

  // The type rules follow eager's kernels, from which the strides that PyTorch traces can differ.
  const Type& EagerType(ValueId value, const Call* call) {
    const NodeId id = graph_.producer(value);
    if (!graph_[id].has_recorded_types || !call->op->type_rule) return graph_.type(value);
    // On a GPU the caller and cuDNN have a say in attention's kernel, and so in its strides.
    if (call->op->family == Family::kAttention && graph_.type(value).device != "cpu")
      return graph_.type(value);
    const Typing& typing = typer_.Infer(call, graph_[id].mode, OperandTypes(id));
    const uint32_t index = graph_.result_index(value);
    return index < typing.results.size() ? *typing.results[index] : graph_.type(value);
  }

  void TraceCall(NodeId id) {
    const Node& node = graph_[id];
    const Call* call = node.call != nullptr ? node.call : BindAgain(id);
    if (call == nullptr) {
      const bool is_known = tape_.ops().Knows(*node.syntax);
      return CopyCall(id, is_known ? "its arguments or their types fit no form that has a rule"
                                   : "it has no derivative rule");
    }
    if (graph_.num_results(id) > 0 && graph_.type(graph_.result(id)).kind == Type::Kind::kInt)
      return CopyCall(id, "it gives a size");
    // Each node carries its mode, so a switch of modes has nothing left to do.
    const auto takes_tensors = [](const Parameter& each) {
      return each.kind <= Parameter::Kind::kTensorLike;
    };
    if (EffectsOf(graph_, id).barrier &&
        std::ranges::none_of(call->op->schema.parameters, takes_tensors))
      return;

    objects_.set_mode(node.mode);
    Args results;
    try {
      objects_.Emit(*call->op, WithObjects(id, call->args)).ForEachLeaf([&](const Arg& leaf) {
        results.push_back(leaf);
      });
    } catch (const Undecided& reason) {
      return CopyCall(id, reason.what());
    }
    for (uint32_t i = 0; i < std::min<size_t>(results.size(), graph_.num_results(id)); ++i) {
      const ValueId old_value = graph_.result(id, i);
      objects_of_[old_value] = results[i];
      if (!results[i].is<Ref>()) continue;
      // Autocast's lists differ between releases, so the dtype that PyTorch recorded counts.
      if (const Type& recorded = graph_.type(old_value);
          node.mode.autocast && recorded.is_tensor()) {
        objects_of_[old_value] = results[i] = objects_.Cast(results[i], recorded.dtype);
      }
      if (EffectsOf(graph_, id).aliases.empty() && facts_.visible_strides()[old_value]) {
        objects_.Restride(results[i], EagerType(old_value, call));
      }
      PassOnLabel(graph_.label(old_value), objects_.Read(results[i]));
    }
  }

  void PassOnLabel(const Label& old_label, ValueId value) {
    Label& label = tape_.graph().label(value);
    if (!label.name.empty()) return;
    label.name = old_label.name;
    label.meta = old_label.meta;
  }

  // A call that we cannot see into may stay, if no gradient and no write passes through it.
  void CopyCall(NodeId id, std::string_view obstacle) {
    const Node& node = graph_[id];
    const Effects effects = EffectsOf(graph_, id);
    const auto may_take_gradient = [&](ValueId value) {
      const Type& type = graph_.type(value);
      return type.kind == Type::Kind::kUnknown ||
             (type.is_tensor() && CategoryOf(type.dtype) >= Category::kFloat);
    };
    Values operands;
    bool is_reached = false;
    for (const ValueId operand : graph_.operands(id)) {
      if (!objects_of_[operand].is<Ref>()) GiveUp("{}", obstacle);
      operands.push_back(objects_.Read(objects_of_[operand]));
      is_reached |= node.mode.grad && tape_.NeedsGradient(operands.back());
    }
    if (is_reached && std::ranges::any_of(graph_.results(id), may_take_gradient))
      GiveUp("{}", obstacle);
    if (effects.barrier || !effects.writes.empty())
      GiveUp("it may write in place, and {}", obstacle);
    // It would view the input's new value, and could not be made again once that is stored.
    Storage& storage = facts_.storage();
    for (const uint32_t index : effects.aliases) {
      const ValueId viewed = graph_.operand(id, index);
      if (storage.IsExternal(viewed) && storage.IsWritten(viewed) && storage.Escapes(viewed))
        GiveUp("a result may view a written input through it, and {}", obstacle);
    }

    const NodeId copy = tape_.Copy(node, operands, TypesOf(graph_, graph_.results(id)));
    for (const uint32_t index : effects.aliases)
      objects_.Pin(objects_of_[graph_.operand(id, index)]);
    for (uint32_t i = 0; i < graph_.num_results(id); ++i) {
      const ValueId value = tape_.graph().result(copy, i);
      tape_.graph().label(value) = graph_.label(graph_.result(id, i));
      const Arg& object = objects_of_[graph_.result(id, i)] = objects_.AddFresh(value);
      if (!effects.aliases.empty()) objects_.Pin(object);
    }
  }

  const Module& module_;
  const Graph& graph_;
  Facts& facts_;
  Typer& typer_;
  Tape& tape_;
  TensorObjects objects_;
  SideTable<ValueId, Arg> objects_of_;
};

}  // namespace

std::vector<TracedResult> TraceFunctionally(PassContext& context, Tape& tape) {
  return Tracer(context, tape).Run();
}

}  // namespace graphopt
