#include "rules/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "rules/trial.h"

namespace graphopt::rules {
namespace {

constexpr size_t kLeastTrials = 128;  // With few examples, each gets more.
constexpr size_t kTrialsWhileShrinking = 48;
constexpr size_t kMaxSimplified = 256, kMaxShown = 12;

// Sixteen bits hide most differences, so such examples are there mainly for their types.
bool IsNarrow(const Example& example) {
  return std::ranges::any_of(example.tensors, [](const Type& type) {
    return IsFloat(type.dtype) && ByteWidth(type.dtype) < 4;
  });
}

Example WithLowerAxes(Example example) {
  const Rule& rule = example.bindings.rule();
  for (const StepId id : rule.signature.results) {
    if (rule[id].sort == Sort::kAxis && example.bindings.Get(id) != Arg(0))
      example.bindings.Set(id, 0, example.bindings.Get(id).get<Size>() - 1);
  }
  return example;
}

// Examples in float32, with one axis fewer, or with a smaller size.
std::vector<Example> SmallerThan(const Example& example) {
  std::vector<Example> smaller;
  const auto reshape = [&](const std::function<void(size_t, Shape&)>& change) {
    Example& next = smaller.emplace_back(example);
    for (size_t i = 0; i < next.tensors.size(); ++i) {
      change(i, next.tensors[i].shape);
      next.tensors[i].strides = ContiguousStrides(next.tensors[i].shape);
    }
    if (next.tensors == example.tensors) smaller.pop_back();
  };
  Example usual = example;
  for (Type& type : usual.tensors) type.dtype = IsFloat(type.dtype) ? DType::kFloat32 : type.dtype;
  if (usual.tensors != example.tensors) smaller.push_back(std::move(usual));
  const auto drop_first = [](Shape& shape) {
    if (!shape.empty()) shape.erase(shape.begin());
  };
  reshape([&](size_t, Shape& shape) { drop_first(shape); });
  if (!smaller.empty()) smaller.push_back(WithLowerAxes(smaller.back()));
  for (const int64_t size : example.Sizes()) {
    for (const int64_t less : {int64_t{1}, int64_t{2}, size / 2, size - 1}) {
      if (less > 0 && less < size) smaller.push_back(example.Resized(size, less));
    }
  }
  for (size_t tensor = 0; tensor < example.tensors.size(); ++tensor) {
    reshape([&](size_t i, Shape& shape) { i == tensor ? drop_first(shape) : void(); });
    for (int axis = 0; axis < example.tensors[tensor].rank(); ++axis)
      reshape([&](size_t i, Shape& shape) { i == tensor ? void(shape[axis] = 1) : void(); });
  }
  return smaller;
}

class Checker {
 public:
  explicit Checker(const OpTable& ops) : machine_(ops, 0, Dropouts::kDraw) {}

  Verdict Run(const std::vector<Example>& examples) && {
    const size_t each = std::clamp(kLeastTrials / examples.size(), kFlavours, 2 * kFlavours);
    for (const Example& example : examples) {
      const size_t before = verdict_.trials;
      if (std::optional<Data> data =
              FindDifference(example, IsNarrow(example) && examples.size() > 1 ? each / 2 : each)) {
        Minimize(example, *std::move(data));
        break;
      }
      verdict_.examples += verdict_.trials > before ? 1 : 0;
    }
    return std::move(verdict_);
  }

 private:
  // Each example gets ordinary numbers, and the other flavours take turns.
  std::optional<Data> FindDifference(const Example& example, size_t trials) {
    for (size_t i = 0; i < trials; ++i) {
      const Flavour flavour = i == 0 ? Flavour::kOrdinary : Flavour(1 + turn_++ % (kFlavours - 1));
      Data data = DrawData(example, flavour, rng_);
      const Finding finding = RunTrial(example, data, machine_);
      if (!finding.difference.empty()) return data;
      verdict_.joins_gradients |= finding.joins_gradients;
      verdict_.trials += finding.has_compared ? 1 : 0;
      if (verdict_.unevaluated.empty()) verdict_.unevaluated = finding.unevaluated;
      if (verdict_.undifferentiated.empty()) verdict_.undifferentiated = finding.undifferentiated;
    }
    return std::nullopt;
  }

  void Minimize(Example example, Data data) {
    for (bool has_shrunk = true; std::exchange(has_shrunk, false);) {
      for (Example& smaller : SmallerThan(example)) {
        if (!Accepts(machine_.ops(), smaller)) continue;
        std::optional<Data> found = FindDifference(smaller, kTrialsWhileShrinking);
        if (!found) continue;
        example = std::move(smaller);
        data = *std::move(found);
        has_shrunk = true;
        break;
      }
    }
    if (example.CountElements() <= kMaxSimplified) Simplify(example, data);
    verdict_.counterexample = example.Describe(
        [&](size_t tensor) { return Spell(example.tensors[tensor], data.tensors[tensor]); });
    verdict_.counterexample.push_back(RunTrial(example, data, machine_).difference);
  }

  void Simplify(const Example& example, Data& data) {
    const bool was_in_gradient = RunTrial(example, data, machine_).is_in_gradient;
    for (size_t i = 0; i < data.tensors.size(); ++i) {
      for (double& element : data.tensors[i]) {
        const double found = element;
        for (const double simpler :
             {1.0, 2.0, -1.0, 0.0, std::round(found), std::round(found * 4) / 4, found}) {
          element = RoundTo(example.tensors[i].dtype, simpler);
          const Finding finding = RunTrial(example, data, machine_);
          if (!finding.difference.empty() && finding.is_in_gradient <= was_in_gradient) break;
        }
      }
    }
  }

  static std::string Spell(const Type& type, const Elements& elements) {
    std::vector<std::string> shown;
    for (const double x : elements | std::views::take(kMaxShown))
      shown.push_back(ByteWidth(type.dtype) == 8 ? fmt::to_string(x)
                                                 : fmt::to_string(static_cast<float>(x)));
    if (elements.size() > kMaxShown) shown.emplace_back("...");
    return type.rank() == 0 ? " = " + shown.front()
                            : fmt::format(" = [{}]", fmt::join(shown, ", "));
  }

  ReferenceMachine machine_;
  Rng rng_{0, Rng::Purpose::kInputs};
  size_t turn_ = 0;
  Verdict verdict_;
};

}  // namespace

Verdict Check(const OpTable& ops, const std::vector<Example>& examples) {
  return Checker(ops).Run(examples);
}

bool KeepsErrors(const OpTable& ops, const Example& example) {
  const Rule& rule = example.bindings.rule();
  ReferenceMachine machine(ops, 0, Dropouts::kDraw);
  Rng rng(0, Rng::Purpose::kInputs);
  Data data = DrawData(example, Flavour::kPositive, rng);
  std::vector<int64_t> indices = example.Sizes();
  indices.insert(indices.end(), {-1, -100, 100});
  bool has_raised = false;
  for (size_t i = 0; i < data.tensors.size(); ++i) {
    if (CategoryOf(example.tensors[i].dtype) != Category::kInteger || data.tensors[i].empty())
      continue;
    std::ranges::fill(data.tensors[i], 0);
    for (const int64_t index : indices) {
      data.tensors[i].back() = static_cast<double>(index);
      if (!Raises(example, rule.pattern, data, machine)) continue;
      if (!Raises(example, rule.replacement, data, machine)) return false;
      has_raised = true;
    }
    data.tensors[i].back() = 0;
  }
  return has_raised;
}

}  // namespace graphopt::rules
