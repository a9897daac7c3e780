// Makes one call of the calls whose rows are independent, which the runtime runs tile by tile.
//
//   before:  h = linear(x, u)        after:  y, = region([x, u, v], "graph(x0: f32[n, 8], ...")
//            r = relu(h)
//            y = linear(r, v)
//
// A dropout in a region becomes a multiply, by the same mask drawn beforehand.
//
// Legal:    no call mixes the rows, has an effect or runs under autocast, and nothing writes to an
//           operand or a result afterwards. The same results of the graph send a gradient to each,
//           unless `across_results` allows what separate_results.h says.
// Pays:     a tile stays in the cache from the first layer to the last, nothing is stacked, and few
//           activations are saved. It costs a transpose at each end, and much of a second forward.
// Numerics: reassociating.
// Cost:     linear.
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "analysis/dependences.h"
#include "formats/text.h"
#include "passes/batch/dropout_masks.h"
#include "passes/fuse/profit.h"
#include "passes/fuse/separate_results.h"
#include "runtime/region_op.h"

namespace graphopt {
namespace {

constexpr Reason kEndsRegion{
    "ends-region", "The runtime cannot run this call tile by tile, so the region before it ends.",
    "A region goes on through calls that treat each row alone, out of place and without autocast."};

struct Plan {
  const Candidate* candidate;
  Outlined outlined;
};

size_t CountCalls(const Graph& graph, const Candidate& candidate) {
  return std::ranges::count_if(candidate.nodes, [&](NodeId id) { return !IsView(graph, id); });
}

CostChange Price(PassContext& context, Unit& unit, const Plan& plan) {
  const int64_t threads = std::clamp<int64_t>(context.option<int64_t>("threads"), 1, 1024);
  return PriceRegion(context.backend(), static_cast<int>(threads), unit, *plan.candidate,
                     plan.outlined);
}

// The seconds that those which pay would save.
double TotalGain(PassContext& context, Unit& unit, Regions& regions) {
  double gain = 0;
  for (const Candidate& candidate : regions.candidates) {
    if (CountCalls(unit.graph, candidate) < 2) continue;
    Rewriter::Attempt([&] {
      const CostChange change =
          Price(context, unit, {&candidate, Outline(unit, regions, candidate)});
      gain += std::max(change.removed.seconds - change.added.seconds, 0.0);
      return Outcome();
    });
  }
  return gain;
}

Regions Find(PassContext& context, Unit& unit, Formation formation = {}) {
  const auto find = [&] {
    return context.option<bool>("across_results")
               ? FindRegionsAcrossResults(context, unit, formation)
               : FindRegions(context, unit, formation);
  };
  Regions by_sample = find();
  if (!by_sample.has_few_sequences) return by_sample;
  formation.tiles_positions = true;
  Regions by_position = find();
  const bool is_worse = TotalGain(context, unit, by_position) < TotalGain(context, unit, by_sample);
  return std::move(is_worse ? by_sample : by_position);
}

// Those that stand in a region that would pay.
absl::flat_hash_set<NodeId> FindDropouts(PassContext& context, Unit& unit) {
  const Graph& graph = unit.graph;
  const InputSymbols symbols(graph);
  const auto can_split = [&](NodeId id) {
    return OpName(graph, id) == "dropout" && IsDrawingDropout(graph, id) &&
           CanBecomeProduct(graph, id, symbols) && MaskTypeOf(graph, id).is_contiguous();
  };
  absl::flat_hash_set<NodeId> all, chosen;
  for (const NodeId id : graph.nodes()) {
    if (can_split(id)) all.insert(id);
  }
  if (all.empty()) return all;
  const auto is_dropout = [&](NodeId id) { return all.contains(id); };
  Regions regions = Find(context, unit, {.is_overlooked = is_dropout});
  for (const Candidate& candidate : regions.candidates) {
    if (CountCalls(graph, candidate) < 2 || std::ranges::none_of(candidate.nodes, is_dropout))
      continue;
    Rewriter::Attempt([&] {
      const Plan plan{&candidate, Outline(unit, regions, candidate)};
      if (Price(context, unit, plan).pays() || context.ignores_cost())
        std::ranges::copy_if(candidate.nodes, std::inserter(chosen, chosen.end()), is_dropout);
      return Outcome();
    });
  }
  return chosen;
}

void SplitDropouts(PassContext& context, Unit& unit) {
  const absl::flat_hash_set<NodeId> dropouts = FindDropouts(context, unit);
  if (dropouts.empty()) return;
  Rewriter rewriter(context, unit);
  rewriter.Sweep([&](NodeId id) {
    if (!dropouts.contains(id)) return;
    rewriter.Try(context.pass(), id, [&] {
      DrawMasksApart(rewriter, {id});
      return Applied("dropout", "its mask is drawn before the region");
    });
  });
}

std::optional<Outcome> WhyNotFuse(PassContext& context, Unit& unit, const Plan& plan) {
  const Graph& graph = unit.graph;
  const NodeId first = plan.candidate->nodes.front();
  const Policy policy = context.policies().Judge(context.pass().name, graph, first,
                                                 {.groups = CountCalls(graph, *plan.candidate)});
  if (policy == Policy::kNever) return TunedOff();
  // Pricing compiles the body, which is also the last check that the runtime takes it.
  const CostChange change = Price(context, unit, plan);
  if (policy == Policy::kAlways || change.pays()) return std::nullopt;
  return Missed(kUnprofitable, "{}", change.ToString());
}

std::vector<Plan> Choose(PassContext& context, Unit& unit, Regions& regions) {
  const Graph& graph = unit.graph;
  std::vector<Plan> plans;
  for (const Candidate& candidate : regions.candidates) {
    if (CountCalls(graph, candidate) < 2) continue;
    context.Report(context.pass(), graph[candidate.nodes.front()].label, Rewriter::Attempt([&] {
                     Plan plan{&candidate, Outline(unit, regions, candidate)};
                     if (plan.outlined.results.empty()) return Outcome();
                     if (const std::optional<Outcome> refusal = WhyNotFuse(context, unit, plan))
                       return *refusal;
                     plans.push_back(std::move(plan));
                     return Outcome();
                   }));
  }
  return plans;
}

Outcome Fuse(Rewriter& rewriter, const Plan& plan) {
  const Graph& graph = rewriter.graph();
  Args operands;
  for (const ValueId operand : plan.outlined.operands)
    operands.push_back(ToArg(graph.Successor(operand)));
  Arg parameters;
  if (plan.candidate->has_separate_results)
    parameters = Arg::List(FindParameters(graph, plan.outlined));
  const Arg results = rewriter.Emit(
      tiles::kRegionOp,
      {Arg::List(operands), PrintText(plan.outlined.body, History::kOmit), parameters});
  for (size_t i = 0; i < plan.outlined.results.size(); ++i)
    rewriter.ReplaceWithFresh(plan.outlined.results[i], results.items()[i]);
  // A lookup is never dead code, since it may raise.
  for (const NodeId id : plan.outlined.replaced) rewriter.Remove(id);
  return Applied("region", fmt::format("{} calls as one, over {} rows",
                                       CountCalls(graph, *plan.candidate), plan.candidate->rows));
}

void FuseTiles(PassContext& context) {
  Unit& unit = context.units().front();
  SplitDropouts(context, unit);
  Regions regions = Find(context, unit);
  const std::vector<Plan> plans = Choose(context, unit, regions);
  if (plans.empty()) return;
  for (const auto& [id, reason] : regions.ends)
    context.Report(context.pass(), unit.graph[id].label, Missed(kEndsRegion, "{}", reason));

  std::vector<absl::Span<const NodeId>> groups;
  absl::flat_hash_map<NodeId, const Plan*> starting_at;
  for (const Plan& plan : plans) {
    groups.emplace_back(plan.candidate->nodes);
    starting_at[plan.candidate->nodes.front()] = &plan;
  }
  Rewriter rewriter(context, unit);
  rewriter.Reorder(Dependences(unit.graph, unit.facts.storage()).OrderWithAdjacent(groups));
  rewriter.Sweep([&](NodeId id) {
    if (const auto found = starting_at.find(id); found != starting_at.end())
      rewriter.Try(context.pass(), id, [&] { return Fuse(rewriter, *found->second); });
  });
}

}  // namespace

Pass MakeFuseTiles() {
  return {
      .name = "fuse_tiles",
      .summary = "Forms regions for graphopt's CPU runtime; hosts that have it switch it on",
      .stages = {Stage::kPreGrad},
      .numerics = Numerics::kReassociating,
      .options =
          {{"threads", int64_t{1}, "How many threads the host has; PyTorch detects it"},
           {"across_results", false,
            "Let a region serve results that may get separate backwards, as optimize_module does"}},
      .reasons = {kEndsRegion},
      .run = FuseTiles,
      .is_opt_in = true,
      .runs_once = true,
      .needs_normal_form = true};
}

}  // namespace graphopt
