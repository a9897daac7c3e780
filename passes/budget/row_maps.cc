#include "passes/budget/row_maps.h"

#include <algorithm>

#include "ops/entries/common/lanes.h"

namespace graphopt {
namespace {

constexpr int kWhole = RowMap::kWhole, kSummed = RowMap::kSummed;

class Mapper {
 public:
  Mapper(const Graph& graph, NodeId id)
      : graph_(graph), id_(id), call_(graph, id), result_(graph.type(graph.result(id))) {}

  std::vector<RowMap> Maps() && {
    const Op& op = call_.op();
    const std::string& name = op.name;
    if (op.is(Trait::kPointwise) || op.is(Trait::kCast) || op.is(Trait::kCopy) ||
        name == "expand" || name == "detach") {
      AddBroadcasting();
    } else if (op.schema.Find("size") >= 0 &&
               (graph_.num_operands(id_) == 0 || op.is(Trait::kReadsOnlyShape))) {
      AddFilling();
    } else if (op.is(Trait::kReadsOnlyShape)) {
      AddBroadcasting();
    } else if (IsLoweredMatmul(graph_, id_)) {
      AddMatmul();
    } else if (op.layout_kind == LayoutKind::kReshape) {
      AddReshape();
    } else if (name == "permute") {
      const std::vector<int> order = call_.axes("dims");
      for (int axis = 0; axis < result_.rank(); ++axis) maps_.push_back({{order[axis]}, {axis}});
    } else if (name == "nll_loss_forward" || name == "nll_loss_backward") {
      AddLoss();
    } else if (op.is(Trait::kReduction) || op.layout_kind == LayoutKind::kSlice || name == "cat" ||
               name == "gather" || name.starts_with("scatter") || name.starts_with("slice_") ||
               name.ends_with("softmax_backward_data")) {
      AddAlongAxes();
    }
    return std::move(maps_);
  }

 private:
  const Type& OperandType(uint32_t position) const {
    return graph_.type(graph_.operand(id_, position));
  }

  // For an operand that is broadcast to the result. None if its size may be either.
  std::optional<int> BroadcastAxis(const Type& operand, int axis) const {
    const int own = axis - (result_.rank() - operand.rank());
    if (own < 0 || operand.shape[own] == 1) return kWhole;
    return operand.shape[own] == result_.shape[axis] ? std::optional(own) : std::nullopt;
  }

  void AddBroadcasting() {
    for (int axis = 0; axis < result_.rank(); ++axis) {
      RowMap map{.results = {axis}};
      for (const ValueId operand : graph_.operands(id_)) {
        if (const std::optional<int> own = BroadcastAxis(graph_.type(operand), axis))
          map.operands.push_back(*own);
      }
      if (map.operands.size() == graph_.num_operands(id_)) maps_.push_back(std::move(map));
    }
  }

  // An operand gives only its dtype and device.
  void AddFilling() {
    if (call_.op().schema.Find("stride") >= 0) return;
    if (result_.rank() == 0 && graph_.num_operands(id_) == 1) {
      for (int axis = 0; axis < OperandType(0).rank(); ++axis) maps_.push_back({{axis}, {kWhole}});
    }
    for (int axis = 0; axis < result_.rank(); ++axis) {
      RowMap map{.results = {axis}};
      for (const ValueId operand : graph_.operands(id_))
        map.operands.push_back(graph_.type(operand).shape == result_.shape ? axis : kWhole);
      maps_.push_back(std::move(map));
    }
  }

  void AddMatmul() {
    const bool has_addend = graph_.num_operands(id_) == 3;
    const int rows = result_.rank() - 2, columns = rows + 1;
    const auto add = [&](int left, int right, int result) {
      if (!has_addend) return maps_.push_back({{left, right}, {result}});
      if (const std::optional<int> addend = BroadcastAxis(OperandType(0), result))
        maps_.push_back({{*addend, left, right}, {result}});
    };
    if (rows == 1) add(0, 0, 0);
    add(rows, kWhole, rows);
    add(kWhole, columns, columns);
    if (!has_addend) return add(columns, rows, kSummed);
    // The first chunk takes the addend, and each later one the sum so far.
    if (call_["beta"] == Arg(1) && call_["alpha"] == Arg(1) && ByteWidth(result_.dtype) >= 4)
      maps_.push_back({{kWhole, columns, rows}, {kSummed}});
  }

  // Two axes hold the same rows if as many elements come before each.
  void AddReshape() {
    if (graph_.num_operands(id_) != 1) return;
    const Shape& from = OperandType(0).shape;
    Size before = 1;
    for (int axis = 0; axis < std::ssize(from); before *= from[axis++]) {
      Size reached = 1;
      for (int other = 0; other < result_.rank(); reached *= result_.shape[other++]) {
        if (reached == before && from[axis] != 1 && result_.shape[other] != 1)
          maps_.push_back({{axis}, {other}});
      }
    }
  }

  void AddLoss() {
    const bool is_reduced = call_.integer("reduction") != 0;
    const bool is_forward = graph_.num_results(id_) == 2;
    if (call_.tensor("self").rank() != 2) return;
    RowMap map;
    if (!is_forward) map.operands.push_back(is_reduced ? kWhole : 0);
    map.operands.insert(map.operands.end(), {0, 0});
    map.operands.resize(graph_.num_operands(id_), kWhole);
    map.results.push_back(is_forward && is_reduced ? kSummed : 0);
    map.results.resize(graph_.num_results(id_), kSummed);
    maps_.push_back(std::move(map));
  }

  void AddAlongAxes() {
    const bool adds_up = call_.op().is(Trait::kSum) || call_.op().is(Trait::kMean);
    if (call_.op().schema.Find("dim") < 0 && !adds_up) return;
    const Shape& shape = call_.input().shape;
    const std::vector<int> working = WorkingAxes(call_);
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      RowMap map;
      map.operands.resize(graph_.num_operands(id_), axis);
      const auto has_the_rows = [&](ValueId operand) {
        const Type& type = graph_.type(operand);
        return type.rank() == std::ssize(shape) && type.shape[axis] == shape[axis];
      };
      if (!std::ranges::all_of(graph_.operands(id_), has_the_rows)) continue;
      const bool is_working = std::ranges::count(working, axis) > 0;
      if (is_working && !adds_up) continue;
      const auto earlier = std::ranges::count_if(working, [&](int each) { return each < axis; });
      for (const ValueId result : graph_.results(id_)) {
        const bool keeps_rank = graph_.type(result).rank() == std::ssize(shape);
        map.results.push_back(is_working ? kSummed
                                         : axis - static_cast<int>(keeps_rank ? 0 : earlier));
      }
      maps_.push_back(std::move(map));
    }
  }

  const Graph& graph_;
  const NodeId id_;
  const NodeCall call_;
  const Type& result_;
  std::vector<RowMap> maps_;
};

}  // namespace

std::vector<RowMap> RowMapsOf(const Graph& graph, NodeId id) {
  const auto is_tensor = [&](ValueId value) { return graph.type(value).is_tensor(); };
  const Node& node = graph[id];
  if (node.call == nullptr || node.has_recorded_types || graph.num_results(id) == 0 ||
      !std::ranges::all_of(graph.operands(id), is_tensor) ||
      !std::ranges::all_of(graph.results(id), is_tensor) || !EffectsOf(graph, id).is_pure())
    return {};
  return Mapper(graph, id).Maps();
}

}  // namespace graphopt
