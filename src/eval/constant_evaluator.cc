#include "eval/constant_evaluator.h"

#include "analysis/node_call.h"
#include "eval/stored_values.h"

namespace graphopt {
namespace {

constexpr int64_t kPieceElements = 1 << 14;
constexpr int64_t kMaxEffort = 512;  // It also bounds the recursion.
// A call that runs whole holds about three doubles for each element of an operand or a result. That
// may take this share of the weights' bytes, or else a size that no process notices.
constexpr double kBytesPerElement = 3 * sizeof(double), kShareOfWeights = 0.2, kFreeBytes = 8 << 20;

int64_t Count(const Type& type) { return type.numel().constant(); }

std::vector<int64_t> Range(int64_t begin, int64_t end) {
  std::vector<int64_t> positions(end - begin);
  std::iota(positions.begin(), positions.end(), begin);
  return positions;
}

// From row-major positions in a view to places in its storage.
std::vector<int64_t> Locate(const Tensor& view, std::vector<int64_t> positions) {
  Dims shape, strides;  // Innermost first, and merged where they can be, to spare divisions.
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] == 1) continue;
    if (!shape.empty() && view.strides[axis] == shape.back() * strides.back()) {
      shape.back() *= view.shape[axis];
    } else {
      shape.push_back(view.shape[axis]);
      strides.push_back(view.strides[axis]);
    }
  }
  for (int64_t& position : positions) {
    int64_t rest = std::exchange(position, view.offset);
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
      position += rest % shape[axis] * strides[axis];
      rest /= shape[axis];
    }
    if (!shape.empty()) position += rest * strides.back();
  }
  return positions;
}

// Contiguous, and without elements.
Value Hollow(const Type& like) {
  const Type type = Type::Tensor(like.dtype, like.shape, like.device);
  return {type,
          {std::make_shared<Elements>(), type.dtype, ToDims(type.shape), ToDims(type.strides)}};
}

Elements Pick(const Elements& all, const std::vector<int64_t>& positions) {
  Elements picked(positions.size());
  std::ranges::transform(positions, picked.begin(), [&](int64_t at) { return all[at]; });
  return picked;
}

}  // namespace

ConstantEvaluator::ConstantEvaluator(const OpTable& ops, const Module& module,
                                     StoredTensors weights)
    : pool_(module.pool),
      graph_(module.graph),
      weights_(std::move(weights)),
      machine_(ops, /*seed=*/0, Dropouts::kDraw) {
  double bytes = 0;
  for (const auto& [name, weight] : weights_) bytes += static_cast<double>(weight.bytes().size());
  budget_ = std::max(kFreeBytes, kShareOfWeights * bytes) / kBytesPerElement;
}

ConstantEvaluator::Way ConstantEvaluator::ChooseWay(NodeId id) const {
  if (graph_[id].kind() == NodeKind::kPlaceholder) return Way::kWeight;
  if (graph_[id].call == nullptr || graph_.num_operands(id) == 0) return Way::kWhole;
  const Op& op = *graph_[id].call->op;
  if (op.layout_kind == LayoutKind::kReshape) return Way::kSameOrder;
  if (ViewedOperand(graph_, id) && op.stride_use == StrideUse::kPropagated) return Way::kView;
  if (op.is(Trait::kConcat) && !graph_[id].mode.autocast) return Way::kConcat;
  const bool has_axes = graph_.num_results(id) == 1 && graph_.type(graph_.result(id)).rank() > 0;
  return op.is(Trait::kPointwise) && has_axes ? Way::kPointwise : Way::kWhole;
}

void ConstantEvaluator::CheckWhole(NodeId id) const {
  double elements = 0;
  bool involves_view = static_cast<bool>(ViewedOperand(graph_, id));
  for (const ValueId operand : graph_.operands(id)) {
    elements += graph_.type(operand).numel().Estimate();
    involves_view |= static_cast<bool>(ViewedOperand(graph_, graph_.producer(operand)));
  }
  for (const ValueId result : graph_.results(id))
    elements += graph_.type(result).numel().Estimate();
  if (elements > budget_) GiveUp("computing it would take too much memory beside the weights");
  if (involves_view && graph_[id].call->op->stride_use == StrideUse::kObserved)
    GiveUp("it may read its operand's storage beyond the operand");
}

void ConstantEvaluator::LocateViews(NodeId id) {
  const Node& node = graph_[id];
  if (graph_.num_operands(id) != 1) GiveUp("it views one of several operands");
  const Value source = Hollow(graph_.type(graph_.operand(id, 0)));
  const std::vector<Value> views =
      machine_.Run(*node.call->op, node.call->args, {source}, node.mode);
  for (const ValueId result : graph_.results(id)) {
    const Tensor& view = views_[result] = views.at(graph_.result_index(result)).tensor;
    if (view.storage != source.tensor.storage || view.dtype != source.tensor.dtype)
      GiveUp("it is no plain view");
  }
}

void ConstantEvaluator::Admit(NodeId id) {
  const Way way = ways_[id] = ChooseWay(id);
  int64_t effort = 0;
  for (const ValueId operand : graph_.operands(id)) {
    const int64_t own = efforts_[graph_.producer(operand)];
    effort = way == Way::kPointwise ? effort + own : std::max(effort, own);
  }
  if ((efforts_[id] = effort + 1) > kMaxEffort) GiveUp("it takes over {} calls", kMaxEffort);
  if (way == Way::kWeight && !weights_.contains(graph_[id].label.name)) GiveUp("it has no data");
  if (way == Way::kWhole) CheckWhole(id);
  if (way == Way::kView) LocateViews(id);
  // A trial finds the ops and dtypes that the evaluator lacks. Only an int64 may outgrow a double.
  for (const ValueId result : graph_.results(id)) {
    const Type& type = graph_.type(result);
    EncodeElements(type.dtype, {}, nullptr);
    if (type.dtype == DType::kInt64) {
      Write(result, [](std::string_view) {});
    } else if (Count(type) > 0 && way >= Way::kPointwise) {
      Gather(result, {0});
    }
  }
  Trim(budget_);
}

void ConstantEvaluator::Write(ValueId value, const ByteSink& sink) {
  const Type& type = graph_.type(value);
  // A transpose soon reads each page again, so pages are let go only a few times.
  const int64_t pieces_per_trim = 16 + Count(type) / kPieceElements / 16;
  std::string bytes;
  for (int64_t at = 0; at < Count(type); at += kPieceElements) {
    const Elements piece = Gather(value, Range(at, std::min(at + kPieceElements, Count(type))));
    bytes.resize(piece.size() * ByteWidth(type.dtype));
    EncodeElements(type.dtype, piece, bytes.data());
    sink(bytes);
    if (kept_count_ > 2 * budget_ || (at / kPieceElements + 1) % pieces_per_trim == 0)
      Trim(2 * budget_);
  }
  Trim(budget_);
}

Elements ConstantEvaluator::Gather(ValueId value, const Positions& positions) {
  if (positions.empty()) return {};
  const NodeId id = graph_.producer(value);
  switch (ways_[id]) {
    case Way::kWeight: {
      const StoredTensor& weight = weights_.find(graph_[id].label.name)->second;
      touched_.insert(&weight);
      Elements elements(positions.size());
      std::ranges::transform(positions, elements.begin(), [&](int64_t at) { return weight[at]; });
      return elements;
    }
    case Way::kSameOrder:
      return Gather(graph_.operand(id, 0), positions);
    case Way::kView:
      return Gather(graph_.operand(id, 0), Locate(views_.at(value), positions));
    case Way::kConcat:
      return GatherFromConcat(id, positions);
    case Way::kPointwise:
      return GatherPointwise(id, positions);
    default:
      return Pick(Whole(value), positions);
  }
}

// For each index of the axes before `dim`, each operand gives one run of elements.
Elements ConstantEvaluator::GatherFromConcat(NodeId id, const Positions& positions) {
  const Type& type = graph_.type(graph_.result(id));
  const int axis = WrapAxis(NodeCall(graph_, id).integer("dim"), type.rank());
  const int64_t rounds = Product(Shape(type.shape.begin(), type.shape.begin() + axis)).constant();
  Dims bounds = {0};
  for (const ValueId operand : graph_.operands(id))
    bounds.push_back(bounds.back() + Count(graph_.type(operand)) / rounds);

  struct Request {
    Positions positions, places;
  };
  std::vector<Request> requests(graph_.num_operands(id));
  for (int64_t place = 0; place < std::ssize(positions); ++place) {
    const auto [round, within] = std::div(positions[place], bounds.back());
    const size_t part = std::ranges::upper_bound(bounds, within) - bounds.begin() - 1;
    requests[part].positions.push_back(round * (bounds[part + 1] - bounds[part]) + within -
                                       bounds[part]);
    requests[part].places.push_back(place);
  }
  Elements elements(positions.size());
  for (uint32_t part = 0; part < requests.size(); ++part) {
    const Elements answers = Gather(graph_.operand(id, part), requests[part].positions);
    for (size_t i = 0; i < answers.size(); ++i)
      elements[requests[part].places[i]] = RoundTo(type.dtype, answers[i]);
  }
  return elements;
}

Elements ConstantEvaluator::GatherPointwise(NodeId id, const Positions& positions) {
  const Node& node = graph_[id];
  const Type& result = graph_.type(graph_.result(id));
  std::vector<Value> operands;
  for (const ValueId operand : graph_.operands(id)) {
    const Type& type = graph_.type(operand);
    // A 0-d operand stays one, since it has less say in the result's dtype.
    const Shape shape = type.rank() == 0 ? Shape() : Shape{std::ssize(positions)};
    Value& value = operands.emplace_back(Hollow(Type::Tensor(type.dtype, shape, type.device)));
    Elements& elements = *value.tensor.storage;
    if (type.rank() == 0) {
      elements = Whole(operand);
    } else if (Count(type) == Count(result)) {
      elements = Gather(operand, positions);
    } else {
      const Positions own =
          Locate(Hollow(type).tensor.BroadcastTo(ToDims(result.shape)), positions);
      elements = Count(type) <= kPieceElements ? Pick(Whole(operand), own) : Gather(operand, own);
    }
  }
  const Value computed = machine_.Run(*node.call->op, node.call->args, operands, node.mode).front();
  if (computed.type.dtype != result.dtype || Count(computed.type) != std::ssize(positions))
    GiveUp("it gives another type than the graph records");
  return computed.tensor.Read();
}

const Elements& ConstantEvaluator::Whole(ValueId value) {
  if (const auto found = kept_.find(value); found != kept_.end()) return found->second;
  if (ways_[graph_.producer(value)] == Way::kWhole) {
    RunWhole(graph_.producer(value));
  } else {
    Keep(value, Gather(value, Range(0, Count(graph_.type(value)))));
  }
  return kept_.at(value);
}

void ConstantEvaluator::RunWhole(NodeId id) {
  const Node& node = graph_[id];
  std::vector<Value> operands;
  for (const ValueId operand : graph_.operands(id)) {
    const Type& type = graph_.type(operand);
    operands.emplace_back(Value::Zeros(type)).tensor.Write(Gather(operand, Range(0, Count(type))));
  }
  const std::vector<Value> results =
      node.call != nullptr
          ? machine_.Run(*node.call->op, node.call->args, operands, node.mode)
          : std::vector{ToValue(*node.syntax->value, graph_.type(graph_.result(id)))};
  for (const ValueId result : graph_.results(id)) {
    const Value& computed = results.at(graph_.result_index(result));
    const Type& recorded = graph_.type(result);
    if (computed.type.dtype != recorded.dtype || computed.type.shape != recorded.shape)
      GiveUp("it gives another type than the graph records");
    Keep(result, computed.tensor.Read());
  }
}

void ConstantEvaluator::Keep(ValueId value, Elements elements) {
  kept_count_ += static_cast<double>(elements.size());
  kept_.emplace(value, std::move(elements));
}

void ConstantEvaluator::Trim(double allowance) {
  for (const StoredTensor* weight : std::exchange(touched_, {})) weight->Release();
  if (kept_count_ <= allowance) return;
  kept_.clear();
  kept_count_ = 0;
}

}  // namespace graphopt
