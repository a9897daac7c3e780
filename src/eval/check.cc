#include "eval/check.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <fmt/ranges.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "eval/binding.h"
#include "eval/execution.h"
#include "eval/footprint.h"
#include "eval/inputs.h"
#include "eval/precision.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

bool SameType(const Type& a, const Type& b) { return SameButForStrides(a, b) && SameStrides(a, b); }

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

// Names the first observation that was seen in each storage.
class StorageOwners {
 public:
  // Empty if the storage is new.
  std::string_view Claim(const Value& value, std::string_view name) {
    if (!value.type.is_tensor() || value.type.numel() == 0) return {};
    const auto [owner, is_new] = owners_.emplace(value.tensor.storage.get(), name);
    return is_new ? std::string_view() : owner->second;
  }

 private:
  absl::flat_hash_map<const Elements*, std::string_view> owners_;
};

// For each observation whose values disagree, the relative error.
using Errors = std::map<std::string, double>;

// Compares two executions.
class Judge {
 public:
  // `noise` says how far rounding alone moves the expected values.
  Judge(const Execution& expected, const Execution& actual, Numerics numerics,
        GradientLayouts layouts, Errors noise = {})
      : expected_(expected),
        actual_(actual),
        numerics_(numerics),
        layouts_(layouts),
        noise_(std::move(noise)) {}

  const Errors& errors() const { return errors_; }

  Comparison Decide() {
    if (expected_.structure != actual_.structure) {
      verdict_.differences.emplace_back("the outputs differ in number or in nesting");
      return std::move(verdict_);
    }
    if (expected_.observations.size() != actual_.observations.size()) {
      verdict_.differences.emplace_back("a weight that only one program has is written or trained");
      return std::move(verdict_);
    }
    CompareErrors();
    CompareDropouts();
    for (size_t i = 0; i < expected_.observations.size(); ++i) {
      CompareObservations(expected_.observations[i], actual_.observations[i]);
    }
    CompareQuantizedGradients();
    ReportGaps();
    if (verdict_.compared == 0 && verdict_.differences.empty() && verdict_.unchecked.empty())
      verdict_.unchecked.emplace_back("the programs neither return nor write a value");
    return std::move(verdict_);
  }

 private:
  template <class... Parts>
  void Differ(fmt::format_string<Parts...> format, Parts&&... parts) {
    verdict_.differences.push_back(fmt::format(format, std::forward<Parts>(parts)...));
  }

  // A run with gaps might have raised in one of them. Sizes that the first program refuses are
  // outside its contract, so the second may accept them.
  void CompareErrors() {
    if (const Gap* error = expected_.Find(Gap::Kind::kBadData); error && !actual_.has_gaps) {
      Differ("only in the first program, {}", error->reason);
    }
    for (const Gap::Kind kind : {Gap::Kind::kBadSizes, Gap::Kind::kBadData}) {
      if (const Gap* error = actual_.Find(kind); error && !expected_.has_gaps) {
        Differ("only in the second program, {}", error->reason);
      }
    }
  }

  void CompareDropouts() {
    if (expected_.has_gaps || actual_.has_gaps) return;
    std::map<double, std::pair<int64_t, int64_t>> counts;
    for (const auto& [rate, count] : expected_.dropout_draws) counts[rate].first = count;
    for (const auto& [rate, count] : actual_.dropout_draws) counts[rate].second = count;
    for (const auto& [rate, count] : counts) {
      if (count.first == count.second) continue;
      Differ("dropouts of rate {} draw for {} elements, not {}", rate, count.second, count.first);
    }
  }

  void CompareObservations(const Observation& expected, const Observation& actual) {
    using Kind = Observation::Kind;
    const Value &wanted = expected.value, &got = actual.value;
    const std::string& name = expected.name;
    const bool is_untouched = expected.kind == Kind::kInput && actual.kind == Kind::kInput;
    if (wanted.gap || got.gap) {
      if (!is_untouched) Block((wanted.gap ? wanted : got).gap->reason).push_back(name);
      return;
    }
    const std::string_view wanted_owner = expected_owners_.Claim(wanted, name);
    const std::string_view owner = actual_owners_.Claim(got, name);
    const bool has_layout =
        expected.kind != Kind::kGradient || layouts_ == GradientLayouts::kCompared;
    if (!(has_layout ? SameType : SameButForStrides)(wanted.type, got.type)) {
      return Differ("{} is {}, not {}", name, ToString(got.type), ToString(wanted.type));
    }
    if (has_layout && owner != wanted_owner) {
      Differ("{} shares storage with {}, not with {}", name, owner.empty() ? "nothing" : owner,
             wanted_owner.empty() ? "nothing" : wanted_owner);
    }
    if (!wanted.type.is_tensor() && wanted.type.kind != Type::Kind::kFloat) {
      if (wanted.literal != got.literal) Differ("{} is another constant", name);
      verdict_.compared += is_untouched || wanted.literal.is_none() ? 0 : 1;
      return;
    }
    if (const auto disagreement = FindDisagreement(wanted, got, ClosenessOf(expected))) {
      if (IsNoise(name, RelativeError(wanted, got))) return;
      Differ("{}: {}", name, *disagreement);
    } else if (is_untouched) {
      return;
    } else if (wanted.type.numel() != 0 && !HasFiniteElement(wanted)) {
      return Block("no element is finite on the seeded inputs").push_back(name);
    } else if (ClosenessOf(expected) == Closeness::kQuantized) {
      gradient_errors_.push_back(RelativeError(wanted, got));
    }
    ++verdict_.compared;
  }

  // One gradient may stray further than FP8 explains, but not all of them.
  void CompareQuantizedGradients() {
    const double total = std::accumulate(gradient_errors_.begin(), gradient_errors_.end(), 0.0);
    const auto count = static_cast<double>(gradient_errors_.size());
    if (total <= kQuantizedError * count || IsNoise("the gradients", total / count)) return;
    Differ("the gradients' mean relative error is {:.3g}", total / count);
  }

  bool IsNoise(std::string_view name, double error) {
    constexpr double kMargin = 8;  // A few runs do not find the worst that rounding can do.
    errors_.emplace(name, error);
    const auto noise = noise_.find(std::string(name));
    if (noise == noise_.end() || error > kMargin * noise->second) return false;
    Block("rounding alone moves the values as far as they differ").push_back(name);
    return true;
  }

  Closeness ClosenessOf(const Observation& observation) const {
    if (numerics_ == Numerics::kBitExact) return Closeness::kEqual;
    const bool is_gradient = observation.kind == Observation::Kind::kGradient;
    return numerics_ == Numerics::kLossy && is_gradient ? Closeness::kQuantized
                                                        : Closeness::kRounded;
  }

  std::vector<std::string_view>& Block(const std::string& reason) { return blocked_[reason]; }

  // One line for each cause.
  void ReportGaps() {
    constexpr size_t kMaxNames = 3;
    for (const Execution* execution : {&expected_, &actual_}) {
      for (const std::shared_ptr<const Gap>& gap : execution->lasting_gaps) Block(gap->reason);
    }
    for (const auto& [reason, names] : blocked_) {
      std::string what = fmt::to_string(fmt::join(names | std::views::take(kMaxNames), ", "));
      if (names.size() > kMaxNames) what += fmt::format(" and {} more", names.size() - kMaxNames);
      verdict_.unchecked.push_back(names.empty() ? reason : fmt::format("{}: {}", what, reason));
    }
  }

  const Execution &expected_, &actual_;
  Numerics numerics_;
  GradientLayouts layouts_;
  Errors noise_, errors_;
  StorageOwners expected_owners_, actual_owners_;
  std::map<std::string, std::vector<std::string_view>> blocked_;  // Observations, by the reason.
  std::vector<double> gradient_errors_;
  Comparison verdict_;
};

// Where the reference disagrees with itself under other roundings.
Errors FindNoise(ExecutionSetup setup, const Execution& wanted, Numerics numerics) {
  constexpr int kRuns = 24;
  Jitter jitter(setup.seed, /*quantizes=*/numerics == Numerics::kLossy);
  setup.jitter = &jitter;
  Errors noise;
  for (int i = 0; i < kRuns; ++i) {
    const Execution shaken = Execute(setup, setup.reference);
    Judge judge(wanted, shaken, numerics, GradientLayouts::kCompared);
    judge.Decide();
    for (const auto& [name, error] : judge.errors()) noise[name] = std::max(noise[name], error);
  }
  return noise;
}

Comparison CompareExecutions(const ExecutionSetup& setup, const Execution& wanted,
                             const Execution& got, Numerics numerics, GradientLayouts layouts) {
  Judge judge(wanted, got, numerics, layouts);
  Comparison verdict = judge.Decide();
  if (judge.errors().empty() || numerics == Numerics::kBitExact) return verdict;
  return Judge(wanted, got, numerics, layouts, FindNoise(setup, wanted, numerics)).Decide();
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
  Comparison verdict;
  for (const SizeBinding& sizes : candidates) {
    if (std::optional<std::string> mismatch = CompareSignatures(expected, actual, real, sizes)) {
      verdict.differences.push_back(*std::move(mismatch));
      return verdict;
    }
    if (std::optional<std::string> excess = ExcessMemory(expected, actual, sizes)) {
      verdict.unchecked.push_back(*std::move(excess));
      return verdict;
    }
    const ExecutionSetup setup{ops, expected, sizes, seed, dropouts, real};
    const Execution wanted = Execute(setup, expected);
    const bool is_first = &sizes == &candidates.front();
    if (!is_first && wanted.Find(Gap::Kind::kBadSizes) != nullptr) continue;
    const Execution got = Execute(setup, actual);
    Comparison found = CompareExecutions(setup, wanted, got, numerics, layouts);
    if (!is_first) {
      AddFindings(verdict.differences, found.differences, sizes);
      AddFindings(verdict.unchecked, found.unchecked, sizes);
      return verdict;
    }
    verdict = std::move(found);
    if (!verdict.differences.empty()) return verdict;
  }
  if (candidates.size() > 1) {
    verdict.unchecked.push_back(fmt::format("sizes other than {}: the program raises on all tried",
                                            candidates.front().ToString()));
  }
  return verdict;
}

}  // namespace graphopt
