#include "eval/check.h"

#include <absl/container/flat_hash_set.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "eval/binding.h"
#include "eval/compare_executions.h"
#include "eval/execution.h"
#include "eval/footprint.h"
#include "eval/inputs.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

RealInputs MatchRealInputs(const Graph& expected, const Graph& actual, const GivenData& given) {
  RealInputs real{given.weights};
  for (const auto& [own, other] : {std::pair(&expected, &actual), {&actual, &expected}}) {
    if (given.weights.empty()) break;
    StoredTensors bound = given.weights;
    BindPacks(*own, bound);
    absl::flat_hash_set<std::string> others;
    for (const NodeId id : Placeholders(*other)) others.insert(IdentityOf((*other)[id]));
    for (const NodeId id : Placeholders(*own)) {
      const Node& input = (*own)[id];
      const auto weight = bound.find(input.label.name);
      if (weight == bound.end()) continue;
      real.tensors.emplace(IdentityOf(input), weight->second);
      if (!others.contains(IdentityOf(input))) real.unshared.insert(IdentityOf(input));
    }
  }
  if (given.inputs) real.tensors.insert(given.inputs->begin(), given.inputs->end());
  return real;
}

std::vector<NodeId> SharedInputs(const Graph& graph, const RealInputs& real) {
  std::vector<NodeId> inputs = Placeholders(graph);
  std::erase_if(inputs, [&](NodeId id) { return !real.is_shared(graph[id]); });
  return inputs;
}

// Real data decide their symbols.
std::vector<SizeBinding> SizesToTry(const Module& module, const GivenData& given) {
  std::vector<SizeBinding> candidates = SizeBinding::Candidates(module.graph);
  if (given.inputs) {
    candidates.resize(1);
    FitSizes(module, *given.inputs, candidates.front());
  }
  for (const NodeId id : module.graph.nodes()) {
    const auto weight = given.weights.find(module.graph[id].label.name);
    if (weight == given.weights.end() || !IsWeight(module.graph, id)) continue;
    const Dims& shape = weight->second.shape;
    const Type type = Type::Tensor(weight->second.dtype, Shape(shape.begin(), shape.end()));
    for (SizeBinding& sizes : candidates)
      sizes.Learn(module.graph.type(module.graph.result(id)), type);
  }
  return candidates;
}

// Why the two modules cannot be called alike, if they cannot.
std::optional<std::string> CompareSignatures(const Module& expected, const Module& actual,
                                             const RealInputs& real, const SizeBinding& sizes) {
  if (expected.backward.has_value() != actual.backward.has_value()) {
    return "only one of the programs has a backward";
  }
  const auto is_set = [](NodeId id) { return static_cast<bool>(id); };
  if (expected.backward && !std::ranges::equal(expected.backward->tangents,
                                               actual.backward->tangents, {}, is_set, is_set)) {
    return "the backwards take the gradients of different outputs";
  }
  const std::vector<NodeId> wanted = SharedInputs(expected.graph, real),
                            got = SharedInputs(actual.graph, real);
  if (wanted.size() != got.size()) {
    return fmt::format("there are {} inputs, not {}", got.size(), wanted.size());
  }
  SizeBinding own_sizes = sizes;  // Its symbols may have other names.
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Type& wanted_type = expected.graph.type(expected.graph.result(wanted[i]));
    const Type& type = actual.graph.type(actual.graph.result(got[i]));
    try {
      const Type concrete = sizes.Resolve(wanted_type);
      own_sizes.Learn(type, concrete);
      if (SameType(own_sizes.Resolve(type), concrete)) continue;
    } catch (const Error&) {
      continue;  // The run reports what depends on such a size.
    }
    return fmt::format("input '{}' is {}, not {}", actual.graph[got[i]].label.name, ToString(type),
                       ToString(wanted_type));
  }
  return std::nullopt;
}

// Kernels hold copies of their operands, so half of what the process can have is left to those.
double EvaluatorLimit() {
  double room = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0)
    room = std::min(room, static_cast<double>(limit.rlim_cur));
  return std::min(room / 2, double{kMaxEvaluatorBytes});
}

// The first run's results are held during the second.
std::optional<std::string> ExcessMemory(const Module& expected, const Module& actual,
                                        const SizeBinding& sizes) {
  const double bytes = PeakEvaluatorBytes(expected, sizes) + PeakEvaluatorBytes(actual, sizes);
  if (bytes <= EvaluatorLimit()) return std::nullopt;
  const std::string at = sizes.ToString();
  return fmt::format("everything{}{}: it needs {:.1f} GiB, and the evaluator's limit is {:.3g} GiB",
                     at.empty() ? "" : " with ", at, bytes / 0x1p30, EvaluatorLimit() / 0x1p30);
}

// Adds what a run at other sizes has found, and the first had not.
void AddFindings(std::vector<std::string>& findings, const std::vector<std::string>& more,
                 const SizeBinding& sizes) {
  const absl::flat_hash_set<std::string> known(findings.begin(), findings.end());
  for (const std::string& finding : more) {
    if (known.contains(finding)) continue;
    findings.push_back(fmt::format("with {}, {}", sizes.ToString(), finding));
  }
}

}  // namespace

Comparison Compare(const OpTable& ops, const Module& expected, const Module& actual,
                   Numerics numerics, uint64_t seed, GradientLayouts layouts,
                   const GivenData& given) {
  const Dropouts dropouts =
      numerics >= Numerics::kResampling ? Dropouts::kKeepAll : Dropouts::kDraw;
  const RealInputs real = MatchRealInputs(expected.graph, actual.graph, given);
  const std::vector<SizeBinding> candidates = SizesToTry(expected, given);
  Comparison comparison;
  for (const SizeBinding& sizes : candidates) {
    if (std::optional<std::string> mismatch = CompareSignatures(expected, actual, real, sizes)) {
      comparison.differences.push_back(*std::move(mismatch));
      return comparison;
    }
    if (std::optional<std::string> excess = ExcessMemory(expected, actual, sizes)) {
      comparison.unchecked.push_back(*std::move(excess));
      return comparison;
    }
    const ExecutionSetup setup{ops, expected, sizes, seed, dropouts, real};
    const Execution wanted = Execute(setup, expected);
    const bool is_first = &sizes == &candidates.front();
    if (!is_first && wanted.Find(Gap::Kind::kBadSizes) != nullptr) continue;
    const Execution got = Execute(setup, actual);
    Comparison found = CompareExecutions(setup, wanted, got, numerics, layouts);
    if (!is_first) {
      AddFindings(comparison.differences, found.differences, sizes);
      AddFindings(comparison.unchecked, found.unchecked, sizes);
      return comparison;
    }
    comparison = std::move(found);
    if (!comparison.differences.empty()) return comparison;
  }
  if (candidates.size() > 1) {
    comparison.unchecked.push_back(fmt::format(
        "sizes other than {}: the program raises on all tried", candidates.front().ToString()));
  }
  return comparison;
}

}  // namespace graphopt
