#include "passes/fuse/profit.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <cmath>

#include "analysis/node_call.h"
#include "runtime/body.h"

namespace graphopt {
namespace {

// Entering the runtime from Python, in plain calls. Through a compiler's dispatcher it takes
// longer.
constexpr double kCallsOfForward = 6, kCallsOfBackward = 20, kSlowdownInGeneratedCode = 3;
// An activation that all rows share, such as a head's keys, must be cut from its batch, and its
// gradient put back. Fitted on `looped_heads` at one to seven samples.
constexpr double kItemsOfSharedActivation = 8;
// The target's rate is that of BLAS on small matrices, which it first packs. The runtime does not.
constexpr double kGainWithoutPacking = 1.35;
// From this width on, packing is little of its time.
constexpr double kWideMatrix = 128;
// A stock kernel gives a thread no less work than this.
constexpr double kMinSecondsPerThread = 10e-6;
// A region hides its calls from the other passes, so it must win clearly.
constexpr double kMargin = 1.08;

double WorkSeconds(const Target& target, const Graph& graph, NodeId id, const Cost& cost) {
  const MatmulForm* form = MatmulFormOf(graph, id);
  if (form == nullptr) return cost.work_seconds;
  const NodeCall call(graph, id);
  const Type &left = call.tensor(form->left), &right = call.tensor(form->right);
  const auto is_wide = [](const Size& size) { return size.Estimate() >= kWideMatrix; };
  // The backend counts a bias as a second large gradient.
  const bool is_first_layer =
      call.has("bias") && call.mode().grad && right.requires_grad && !left.requires_grad;
  // BLAS and the bias each start a loop for every row of a narrow result.
  const Type& result = graph.type(graph.result(id));
  const double columns = result.rank() > 1 ? result.shape.back().Estimate() : 1;
  const bool is_narrow = columns > 1 && columns < static_cast<double>(target.narrow_columns);
  return (is_narrow ? 2 * target.row_seconds * result.numel().Estimate() / columns : 0) +
         cost.work_seconds * (is_first_layer ? 2.0 / 3 : 1) /
             (std::ranges::all_of(right.shape, is_wide) ? kGainWithoutPacking : 1);
}

// Siblings share their overhead, as they would in a batch.
Cost PriceBatched(const Backend& backend, int threads, Unit& unit, const Candidate& candidate) {
  const Graph& graph = unit.graph;
  Cost total;
  SideTable<NodeId, uint32_t> depths;
  absl::flat_hash_set<std::tuple<const Call*, const Type*, uint32_t, GradientPaths::Set>> batches;
  for (const NodeId id : candidate.nodes) {
    uint32_t depth = 0;
    for (const ValueId operand : graph.operands(id))
      depth = std::max(depth, depths[graph.producer(operand)]);
    depths[id] = depth + 1;
    const Cost cost = backend.Price(graph, id);
    const ValueId result = graph.result(id);
    const bool is_new = batches
                            .insert({graph[id].call, &graph.type(result), depth,
                                     unit.facts.gradient_paths()[result]})
                            .second;
    const double work = WorkSeconds(backend.target, graph, id, cost);
    total.seconds += work / std::clamp<double>(work / kMinSecondsPerThread, 1, threads);
    // Each further sibling has its operands stacked, and their gradients taken apart.
    const double items = graph.type(result).requires_grad && graph[id].mode.grad ? 10 : 2;
    total.seconds += is_new ? cost.seconds - cost.work_seconds
                            : items * backend.target.item_seconds * (graph.num_operands(id) - 1);
    total.calls += is_new ? 1 : 0;
  }
  return total;
}

double PriceSchedule(const Target& target, int threads, const tiles::Schedule& schedule,
                     double rows) {
  const double parts = tiles::CountParts(schedule, rows, threads);
  const double lanes = std::ceil(rows / parts / tiles::kChunk) * tiles::kChunk;
  const double resident = 4 * static_cast<double>(schedule.scratch_floats + schedule.sums_floats);
  const double spilled =
      std::max(resident - 2 * target.cache_bytes, 0.0) * std::ceil(lanes / tiles::kRows);
  return lanes * schedule.flops_per_row /
             (kGainWithoutPacking * FlopsPerSecond(target, DType::kFloat32, false)) +
         spilled / target.memory_bytes_per_second +
         MovingSeconds(4 * static_cast<double>(schedule.stash_floats) * lanes / tiles::kRows,
                       target) /
             2 +
         MovingSeconds(4 * 2 * parts * static_cast<double>(schedule.sums_floats), target);
}

double CountSharedActivations(const Graph& graph, const Outlined& outlined,
                              const tiles::Body& body) {
  double count = 0;
  for (size_t i = 0; i < outlined.operands.size(); ++i) {
    const ValueId operand = outlined.operands[i];
    count += body.operand_signatures()[i].row_axis < 0 && graph.type(operand).requires_grad &&
             graph[graph.producer(operand)].is_call();
  }
  return count;
}

}  // namespace

CostChange PriceRegion(const Backend& backend, int threads, Unit& unit, const Candidate& candidate,
                       const Outlined& outlined) {
  const Graph& graph = unit.graph;
  const Target& target = backend.target;
  const tiles::Body body(outlined.body);
  const double rows = candidate.rows.Estimate();
  tiles::Flags is_wanted;
  double bytes = 0;
  for (const ValueId operand : outlined.operands) {
    is_wanted.push_back(graph[candidate.nodes.front()].mode.grad &&
                        graph.type(operand).requires_grad);
    bytes += graph.type(operand).bytes();
  }
  for (const ValueId result : outlined.results) bytes += graph.type(result).bytes();
  const auto tensors = static_cast<double>(outlined.operands.size() + outlined.results.size());

  double overhead = kCallsOfForward * target.call_seconds + tensors * target.item_seconds;
  double work = MovingSeconds(bytes, target) / threads;
  if (const auto gradients = static_cast<double>(std::ranges::count(is_wanted, true));
      gradients > 0) {
    const tiles::Training& training = body.Train(is_wanted);
    const double items =
        4 * gradients + kItemsOfSharedActivation * CountSharedActivations(graph, outlined, body);
    overhead += kCallsOfBackward * target.call_seconds + items * target.item_seconds;
    work += PriceSchedule(target, threads, training.forward, rows) +
            PriceSchedule(target, threads, training.whole->schedule, rows) +
            MovingSeconds(bytes, target) / threads;
  } else {
    work += PriceSchedule(target, threads, body.forward(), rows);
  }
  if (backend.behaviour.fuses_pointwise) overhead *= kSlowdownInGeneratedCode;
  return {PriceBatched(backend, threads, unit, candidate),
          {.calls = 1, .seconds = kMargin * (overhead + work)}};
}

}  // namespace graphopt
