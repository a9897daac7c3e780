#include "eval/runner.h"

#include "analysis/node_call.h"
#include "analysis/storage.h"
#include "analysis/verify.h"
#include "eval/machine.h"
#include "eval/stored_values.h"
#include "runtime/region_op.h"

namespace graphopt {
namespace {

// A value stays in its own dtype until the evaluator wants it, so regions convert nothing.
struct Slot {
  std::shared_ptr<const StoredTensor> stored;
  std::shared_ptr<const Value> value;
  size_t uses = 0;  // That are still to come.
};

Slot Hold(StoredTensor tensor) { return {std::make_shared<StoredTensor>(std::move(tensor))}; }
Slot Hold(Value value) { return {.value = std::make_shared<Value>(std::move(value))}; }

std::optional<StoredTensor> ToStored(const Slot& slot) {
  return slot.stored ? *slot.stored : ToStored(*slot.value);
}

// The operands or the results of a region.
class Views {
 public:
  explicit Views(const std::vector<Type>& types) {
    size_t axes = 0;
    for (const Type& type : types) axes += type.rank();
    strides_.reserve(axes);
    views_.reserve(types.size());
    tensors_.reserve(types.size());
  }

  void Add(std::shared_ptr<const StoredTensor> tensor) {
    const Dims& shape = tensor->shape;
    const std::optional<TensorView::Element> element = tiles::ElementOf(tensor->dtype);
    if (!element || strides_.size() + shape.size() > strides_.capacity())
      Fail("its operands do not fit its body");
    strides_.resize(strides_.size() + shape.size());
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides_.rbegin(), int64_t{1},
                        std::multiplies());
    views_.push_back({const_cast<char*>(tensor->data.get()), *element,
                      static_cast<int>(shape.size()), shape.data(),
                      strides_.data() + strides_.size() - shape.size()});
    tensors_.push_back(std::move(tensor));
  }

  tiles::TensorViews all() const { return views_; }
  const std::shared_ptr<const StoredTensor>& operator[](size_t i) const { return tensors_[i]; }

 private:
  std::vector<std::shared_ptr<const StoredTensor>> tensors_;
  std::vector<TensorView> views_;
  Dims strides_;  // It never moves.
};

std::string NameOfInput(const Graph& graph, NodeId id) {
  return IsWeight(graph, id) ? KeyOf(graph[id]) : std::string(graph[id].label.name);
}

}  // namespace

// One run of one graph.
class ModuleRunner::Frame {
 public:
  Frame(const ModuleRunner& runner, const Graph& graph, SizeBinding& sizes,
        ReferenceMachine& machine, const ThreadPool& pool)
      : runner_(runner), graph_(graph), sizes_(sizes), machine_(machine), pool_(pool) {}

  void Define(ValueId id, Slot slot) {
    slot.uses = 0;
    for ([[maybe_unused]] const Graph::UseId use : graph_.uses(id)) ++slot.uses;
    if (slot.value) sizes_.Learn(graph_.type(id), slot.value->type);
    if (slot.uses > 0) slots_[id] = std::move(slot);
  }

  // The evaluator may write to it, so the stored form is dropped.
  const Slot& Evaluated(Slot& slot, ValueId id) const {
    if (!slot.value) {
      slot.value = Hold(ToValue(*slot.stored, sizes_.Resolve(graph_.type(id)))).value;
      slot.stored = nullptr;
    }
    return slot;
  }

  // The caller has defined what comes from outside.
  void Run() {
    for (const NodeId id : graph_.nodes()) {
      const Node& node = graph_[id];
      if (node.kind() == NodeKind::kPlaceholder || id == graph_.last()) continue;
      At([&] { return "cannot run " + DescribeNode(runner_.module_, node.label); },
         [&] { node.is_call() ? RunCall(id) : ReadAttribute(id); });
      for (const ValueId operand : graph_.operands(id)) {
        if (--slots_[operand].uses == 0) slots_[operand] = {};
      }
    }
  }

  const Slot& operator[](ValueId id) { return slots_[id]; }

  // Each leaf of what the graph returns. None stands for what no tensor can hold.
  std::vector<std::optional<StoredTensor>> Returned() {
    std::vector<std::optional<StoredTensor>> leaves;
    graph_[graph_.last()].syntax->args.front().ForEachLeaf([&](const Arg& leaf) {
      const Ref* ref = leaf.get_if<Ref>();
      leaves.push_back(ref != nullptr ? ToStored(slots_[graph_.operand(graph_.last(), ref->index)])
                                      : ToStored(Value::Of(sizes_.Resolve(leaf))));
    });
    return leaves;
  }

 private:
  void ReadAttribute(NodeId id) {
    const ValueId result = graph_.result(id);
    if (const std::optional<Args>& constant = graph_[id].syntax->value) {
      Define(result, Hold(ToValue(*constant, sizes_.Resolve(graph_.type(result)))));
    } else if (graph_.has_uses(result) && slots_[result].uses == 0) {
      Define(result, Hold(Value::Of({})));  // A subgraph or an op, which only unknown calls take.
    }
  }

  void RunCall(NodeId id) {
    const Node& node = graph_[id];
    if (node.call == nullptr) GiveUp("this call of {} is unknown", node.syntax->target);
    if (const auto region = runner_.regions_.find(node.call); region != runner_.regions_.end())
      return RunRegion(id, *region->second);
    std::vector<Value> operands;
    for (const ValueId operand : graph_.operands(id))
      operands.push_back(*Evaluated(slots_[operand], operand).value);
    Args args;
    for (const Arg& arg : node.call->args) args.push_back(sizes_.Resolve(arg));
    std::vector<Value> results;
    try {
      results = machine_.Run(*node.call->op, std::move(args), operands, node.mode);
    } catch (const std::out_of_range&) {
      Fail("it reaches outside a tensor's storage");
    }
    if (results.size() != graph_.num_results(id))
      Fail("it has {} results, not {}", results.size(), graph_.num_results(id));
    for (uint32_t i = 0; i < results.size(); ++i)
      Define(graph_.result(id, i), Hold(std::move(results[i])));
  }

  void RunRegion(NodeId id, const tiles::Body& body) {
    Views operands(body.operands()), results(body.results());
    for (const ValueId operand : graph_.operands(id)) {
      const Slot& slot = slots_[operand];
      operands.Add(slot.stored ? slot.stored : Hold(ToStored(slot).value()).stored);
    }
    const int64_t rows = body.CountRows(operands.all());
    for (const Type& type : body.results()) {
      Dims shape;
      for (const Size& size : type.shape)
        shape.push_back(size.is_constant() ? size.constant() : rows);
      results.Add(Hold(StoredTensor::Allocate(type.dtype, std::move(shape)).first).stored);
    }
    body.Forward(operands.all(), results.all(), {*runner_.kernels_, pool_});
    for (uint32_t i = 0; i < graph_.num_results(id); ++i)
      Define(graph_.result(id, i), {results[i]});
  }

  const ModuleRunner& runner_;
  const Graph& graph_;
  SizeBinding& sizes_;
  ReferenceMachine& machine_;
  const ThreadPool& pool_;
  SideTable<ValueId, Slot> slots_;
};

ModuleRunner::ModuleRunner(std::shared_ptr<const OpTable> ops, Module module,
                           const StoredTensors& weights, const tiles::Kernels* kernels)
    : ops_(std::move(ops)), module_(std::move(module)), kernels_(kernels) {
  const Graph& graph = module_.graph;
  for (const NodeId id : graph.nodes()) {
    if (!IsWeight(graph, id)) continue;
    const auto weight = weights.find(graph[id].label.name);
    if (weight == weights.end()) Fail("missing weight '{}'", KeyOf(graph[id]));
    weights_.emplace(id, Hold(weight->second.Aligned()).stored);
    if (!graph.type(graph.result(id)).numel().is_constant()) symbolic_weights_.insert(*weight);
  }
  FindWrittenInputs();
  if (kernels_ == nullptr) return;
  CompileRegions(graph);
  if (module_.backward) CompileRegions(module_.backward->graph);
}

void ModuleRunner::CompileRegions(const Graph& graph) {
  for (const NodeId id : graph.nodes()) {
    if (OpName(graph, id) != tiles::kRegionOp) continue;
    try {
      auto body = std::make_unique<tiles::Body>(NodeCall(graph, id).text("body"));
      if (body->results().size() == graph.num_results(id))
        regions_.emplace(graph[id].call, std::move(body));
    } catch (const Undecided&) {  // The evaluator runs the calls that it holds.
    }
  }
}

void ModuleRunner::FindWrittenInputs() {
  const Graph& graph = module_.graph;
  Storage storage(graph, /*is_subgraph=*/false);
  std::map<std::string_view, NodeId> groups;
  for (const NodeId id : graph.nodes()) {
    const bool is_input = graph[id].kind() == NodeKind::kPlaceholder;
    if (!(is_input || IsWeight(graph, id)) || !graph.type(graph.result(id)).is_tensor()) continue;
    const NodeId write = storage.LastWrite(graph.result(id));
    if (!write || graph[write].call == nullptr) continue;  // An unknown call fails by itself.
    written_.insert(id);
    const std::string& group = graph[id].syntax->alias_group;
    if (const NodeId other = groups.emplace(group, id).first->second;
        !group.empty() && other != id) {
      Fail("'{}' and '{}' share storage that the graph writes, and no file says how they overlap",
           NameOfInput(graph, other), NameOfInput(graph, id));
    }
  }
}

RunResults ModuleRunner::Run(const StoredTensors& inputs, uint64_t seed,
                             const ThreadPool& pool) const {
  const Graph& graph = module_.graph;
  StoredTensors given = symbolic_weights_;
  for (const auto& [name, tensor] : inputs) given.emplace(name, tensor.Aligned());
  SizeBinding sizes;
  FitSizes(module_, given, sizes);
  ReferenceMachine machine(*ops_, seed, Dropouts::kDraw);

  Frame forward(*this, graph, sizes, machine, pool);
  const auto slot_of = [&](NodeId id) {
    if (const auto weight = weights_.find(id); weight != weights_.end())
      return Slot{weight->second};
    if (const auto input = given.find(graph[id].label.name); input != given.end())
      return Hold(input->second);
    const std::optional<Size>& number = graph.type(graph.result(id)).value;
    return Hold(Value::Of(number ? Arg(sizes.Resolve(*number)) : Arg()));
  };
  std::map<NodeId, Slot> written;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].kind() != NodeKind::kPlaceholder && !weights_.contains(id)) continue;
    At([&] { return fmt::format("the input '{}'", NameOfInput(graph, id)); },
       [&] {
         Slot slot = slot_of(id);
         if (written_.contains(id)) written[id] = forward.Evaluated(slot, graph.result(id));
         forward.Define(graph.result(id), std::move(slot));
       });
  }
  forward.Run();

  RunResults outcome;
  for (size_t i = 0; std::optional<StoredTensor> & result : forward.Returned()) {
    if (result) outcome.results.emplace(std::to_string(i), *std::move(result));
    ++i;
  }
  if (module_.backward) {
    const auto& [backward_graph, saved, tangents] = *module_.backward;
    Frame backward(*this, backward_graph, sizes, machine, pool);
    for (size_t i = 0; i < saved.size(); ++i)
      backward.Define(backward_graph.result(saved[i]), forward[module_.saved_value(i)]);
    for (const NodeId id : tangents) {
      if (!id) continue;
      const Type type = sizes.Resolve(backward_graph.type(backward_graph.result(id)));
      const auto tangent = given.find(backward_graph[id].label.name);
      backward.Define(backward_graph.result(id),
                      tangent != given.end()
                          ? Hold(tangent->second)
                          : Hold(ToValue(Args(CountElements(ToDims(type.shape)), 1), type)));
    }
    backward.Run();
    const std::vector<NodeId> placeholders = Placeholders(graph);
    for (size_t i = 0; std::optional<StoredTensor> & gradient : backward.Returned()) {
      if (gradient) outcome.gradients.emplace(NameOfInput(graph, placeholders.at(i)), *gradient);
      ++i;
    }
  }
  for (const auto& [id, slot] : written)
    outcome.written.emplace(NameOfInput(graph, id), ToStored(slot).value());
  return outcome;
}

}  // namespace graphopt
