#include "eval/compare_executions.h"

#include <absl/container/flat_hash_map.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "eval/precision.h"

namespace graphopt {
namespace {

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

class Comparer {
 public:
  // `noise` says how far rounding alone moves the expected values.
  Comparer(const Execution& expected, const Execution& actual, Numerics numerics,
           GradientLayouts layouts, Errors noise = {})
      : expected_(expected),
        actual_(actual),
        numerics_(numerics),
        layouts_(layouts),
        noise_(std::move(noise)) {}

  const Errors& errors() const { return errors_; }

  Comparison Run() {
    if (expected_.structure != actual_.structure) {
      comparison_.differences.emplace_back("the outputs differ in number or in nesting");
      return std::move(comparison_);
    }
    if (expected_.observations.size() != actual_.observations.size()) {
      comparison_.differences.emplace_back(
          "a weight that only one program has is written or trained");
      return std::move(comparison_);
    }
    CompareErrors();
    CompareDropouts();
    for (size_t i = 0; i < expected_.observations.size(); ++i) {
      CompareObservations(expected_.observations[i], actual_.observations[i]);
    }
    CompareQuantizedGradients();
    ReportGaps();
    if (comparison_.compared == 0 && comparison_.differences.empty() &&
        comparison_.unchecked.empty())
      comparison_.unchecked.emplace_back("the programs neither return nor write a value");
    return std::move(comparison_);
  }

 private:
  template <class... Parts>
  void Differ(fmt::format_string<Parts...> format, Parts&&... parts) {
    comparison_.differences.push_back(fmt::format(format, std::forward<Parts>(parts)...));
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
      comparison_.compared += is_untouched || wanted.literal.is_none() ? 0 : 1;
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
    ++comparison_.compared;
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
      comparison_.unchecked.push_back(names.empty() ? reason : fmt::format("{}: {}", what, reason));
    }
  }

  const Execution &expected_, &actual_;
  Numerics numerics_;
  GradientLayouts layouts_;
  Errors noise_, errors_;
  StorageOwners expected_owners_, actual_owners_;
  std::map<std::string, std::vector<std::string_view>> blocked_;  // Observations, by the reason.
  std::vector<double> gradient_errors_;
  Comparison comparison_;
};

int MostFp8Matmuls(const Execution& execution) {
  int most = 0;
  for (const Observation& each : execution.observations)
    most = std::max(most, each.value.precision.fp8_matmuls);
  return most;
}

// Where the reference disagrees with itself under other roundings.
Errors FindNoise(ExecutionSetup setup, const Execution& wanted, const Execution& got,
                 Numerics numerics) {
  constexpr int kRuns = 24;
  const bool is_lossy = numerics == Numerics::kLossy;
  Jitter jitter(setup.seed, {.saved_values = is_lossy,
                             .linears = is_lossy && MostFp8Matmuls(got) > MostFp8Matmuls(wanted)});
  setup.jitter = &jitter;
  Errors noise;
  for (int i = 0; i < kRuns; ++i) {
    const Execution perturbed = Execute(setup, setup.reference);
    Comparer comparer(wanted, perturbed, numerics, GradientLayouts::kCompared);
    comparer.Run();
    for (const auto& [name, error] : comparer.errors()) noise[name] = std::max(noise[name], error);
  }
  return noise;
}

}  // namespace

bool SameType(const Type& a, const Type& b) { return SameButForStrides(a, b) && SameStrides(a, b); }

Comparison CompareExecutions(const ExecutionSetup& setup, const Execution& wanted,
                             const Execution& got, Numerics numerics, GradientLayouts layouts) {
  Comparer comparer(wanted, got, numerics, layouts);
  Comparison comparison = comparer.Run();
  if (comparer.errors().empty() || numerics == Numerics::kBitExact) return comparison;
  return Comparer(wanted, got, numerics, layouts, FindNoise(setup, wanted, got, numerics)).Run();
}

}  // namespace graphopt
