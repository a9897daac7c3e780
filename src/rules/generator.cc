#include "rules/generator.h"

#include <absl/container/flat_hash_set.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace graphopt::rules {
namespace {

constexpr size_t kExamplesPerVariable = 24, kMaxExamples = 120;
constexpr size_t kAttemptsPerExample = 24, kMaxAttempts = 12000, kRepairs = 24;
constexpr double kUsualElements = 1 << 13, kMaxExampleElements = 1 << 22;
constexpr int kMaxExampleRank = 4;
constexpr double kLeastBound = 32, kMaxLongElements = 1 << 18;
constexpr size_t kLengthenedExamples = 8, kExamplesPerBound = 6, kMaxBounds = 4;

// The large integers that may count positions, as in `x[:4096]`.
std::set<int64_t> BoundsOf(const Rule& rule, const OpTable& ops) {
  std::set<int64_t> bounds;
  const auto collect = [&](const Arg& leaf) {
    const double bound = leaf.is<Size>() && IsNumber(leaf) ? std::abs(ToNumber(leaf)) : 0;
    if (bound >= kLeastBound && bound < kMaxLongElements)
      bounds.insert(static_cast<int64_t>(bound));
  };
  for (const Step& step : rule.steps | std::views::drop(rule.pattern.begin)) {
    if (step.kind != Step::Kind::kCall ||
        std::ranges::any_of(ops.Named(CanonicalTarget(step.syntax.kind, step.syntax.target)),
                            [](const Op* op) { return op->is(Trait::kPointwise); }))
      continue;
    for (const Arg& arg : step.syntax.args) arg.ForEachLeaf(collect);
    for (const auto& [keyword, arg] : step.syntax.kwargs) arg.ForEachLeaf(collect);
  }
  return bounds;
}

// With this size on one axis, or in place of one size everywhere.
std::vector<Example> Lengthened(const Example& example, int64_t size) {
  std::vector<Example> longer;
  for (size_t tensor = 0; tensor < example.tensors.size(); ++tensor) {
    for (int axis = example.tensors[tensor].rank(); axis-- > 0;) {
      Type& type = longer.emplace_back(example).tensors[tensor];
      type.shape[axis] = size;
      type.strides = ContiguousStrides(type.shape);
    }
  }
  for (const int64_t from : example.Sizes()) longer.push_back(example.Resized(from, size));
  return longer;
}

class Generator {
 public:
  Generator(const Rule& rule, const OpTable& ops) : rule_(rule), ops_(ops) {
    for (const double literal : rule.literals) {
      if (literal >= 2 && literal <= 1 << 16 && literal == std::floor(literal))
        mentioned_.push_back(static_cast<int64_t>(literal));
    }
    cones_.resize(rule.pattern.end + 1, rule.signature.results);
    for (StepId id = 0; id < rule.pattern.end; ++id) cones_[id] = ConeOf(id);
  }

  std::vector<Example> Run() && {
    const size_t wanted =
        std::clamp(kExamplesPerVariable * rule_.signature.results.size(), size_t{1}, kMaxExamples);
    // A rule that takes few examples soon repeats them, and one that takes none is given longer.
    while (examples_.size() < wanted && repeats_ < 4 * wanted &&
           attempts_ < (examples_.empty() ? kMaxAttempts : wanted * kAttemptsPerExample)) {
      examples_.empty() || OneIn(2) ? Search() : Vary();
    }
    if (examples_.empty()) {
      const bool is_step = furthest_ < rule_.pattern.end;
      rule_.Refuse(
          is_step ? rule_[furthest_].offset : rule_.offset,
          fmt::format("no example fits {}: {}. If it needs certain dtypes or shapes, state them in "
                      "its signature",
                      is_step ? fmt::format("`{}`", rule_[furthest_].text) : "its conditions",
                      refusal_));
    }
    std::ranges::stable_sort(examples_, {}, &Example::CountElements);
    const std::set<int64_t> bounds = BoundsOf(rule_, ops_);
    for (const int64_t bound : bounds | std::views::take(kMaxBounds)) Exceed(bound);
    return std::move(examples_);
  }

 private:
  size_t Below(size_t count) { return engine_() % count; }
  bool OneIn(size_t count) { return Below(count) == 0; }
  template <class T>
  T Pick(const std::vector<T>& choices) {
    return choices[Below(choices.size())];
  }

  // The variables that a step depends on.
  std::vector<StepId> ConeOf(StepId id) const {
    if (rule_[id].kind == Step::Kind::kVariable) return {id};
    std::vector<StepId> cone;
    rule_[id].ForEachOperand([&](StepId operand) {
      for (const StepId variable : cones_[operand]) {
        if (std::ranges::count(cone, variable) == 0) cone.push_back(variable);
      }
    });
    return cone.empty() ? rule_.signature.results : cone;
  }

  // Returns where the rule refuses it, or nothing if it is taken.
  std::optional<StepId> Offer(const Example& example) {
    ++attempts_;
    const double limit =
        examples_.empty() && attempts_ > kMaxAttempts / 4 ? kMaxExampleElements : kUsualElements;
    if (example.CountElements() > limit) return 0;
    const TypedPattern typed(ops_, example);
    if (typed.refusal) {
      if (typed.refused_at > furthest_) {
        furthest_ = typed.refused_at;
        refusal_ = *typed.refusal;
      }
      return typed.refused_at;
    }
    IsNew(example) ? examples_.push_back(example) : void(++repeats_);
    return std::nullopt;
  }

  // Draws an example, and then draws again the variables of the step that refuses it.
  void Search() {
    size_ = OneIn(2) ? 2 : 3;
    is_uniform_ = OneIn(2);
    uses_literals_ = !mentioned_.empty() && OneIn(3);
    rank_ = Below(kMaxExampleRank + 1);
    dtype_turn_ = searches_++;
    symbols_.assign(rule_.signature.end, std::nullopt);
    Example example(rule_);
    const auto is_list = [&](StepId id) { return rule_[id].is_repeated; };
    if (std::ranges::any_of(rule_.signature.results, is_list))
      example.bindings.length = 1 + Below(3);
    for (const StepId id : rule_.signature.results) Draw(id, example);
    std::optional<StepId> refused = Offer(example);
    for (size_t repair = 0; refused && repair < kRepairs && !rule_.signature.results.empty();
         ++repair) {
      Example candidate = example;
      const std::vector<StepId>& cone = cones_[std::max(*refused, rule_.pattern.begin)];
      const size_t first = OneIn(2) ? cone.size() - 1 - Below(cone.size()) / 2 : Below(cone.size());
      for (size_t i = first, last = OneIn(2) ? first + 1 : cone.size(); i < last; ++i)
        Draw(cone[i], candidate);
      const std::optional<StepId> now = Offer(candidate);
      if (now && *now < *refused) continue;
      example = std::move(candidate);
      refused = now;
    }
  }

  // Changes one thing in an example that is taken.
  void Vary() {
    Example example = Pick(examples_);
    const std::vector<int64_t> sizes = example.Sizes();
    if (sizes.empty() || OneIn(3)) {
      if (!rule_.signature.results.empty()) Draw(Pick(rule_.signature.results), example);
    } else {
      const bool passes_literal = !mentioned_.empty() && OneIn(3);
      const int64_t from = Pick(sizes),
                    to = 1 + (passes_literal ? Pick(mentioned_) : static_cast<int64_t>(Below(5)));
      const bool is_everywhere = OneIn(3);
      example = example.Resized([&](const Size& size) {
        return size == from && (is_everywhere || OneIn(2)) ? to : size;
      });
    }
    Offer(example);
  }

  // Chance seldom finds a size beyond a large bound, and on the axis that it bounds.
  void Exceed(int64_t bound) {
    const size_t before = examples_.size();
    for (size_t i = 0; i < std::min(before, kLengthenedExamples); ++i) {
      for (Example& longer : Lengthened(examples_[i], bound + 2)) {
        if (examples_.size() == before + kExamplesPerBound) return;
        if (IsAffordable(longer) && IsNew(longer)) examples_.push_back(std::move(longer));
      }
    }
  }

  bool IsAffordable(const Example& example) const {
    if (example.CountElements() > kMaxLongElements) return false;
    const TypedPattern typed(ops_, example);
    return !typed.refusal && std::ranges::all_of(rule_.pattern.steps(), [&](StepId id) {
      const Ref* result = typed.bindings.Get(id).get_if<Ref>();
      return result == nullptr || typed.type(*result).numel().Estimate() <= kMaxLongElements;
    });
  }

  bool IsNew(const Example& example) {
    return seen_.insert(fmt::to_string(fmt::join(example.Describe(), ","))).second;
  }

  int64_t DrawSize() {
    if (uses_literals_ && OneIn(2))
      return Pick(mentioned_) * Pick<int64_t>({1, 1, 2}) + Pick<int64_t>({0, 0, 0, 1, -1});
    return is_uniform_ || OneIn(2) ? size_ : Pick<int64_t>({1, 1, 2, 3, 4});
  }

  Shape DrawShape(const Example& example) {
    if (!last_shape_.empty() && OneIn(4)) return last_shape_;
    Shape shape;
    if (!example.tensors.empty() && OneIn(2)) {  // One that broadcasts to another's.
      shape = Pick(example.tensors).shape;
      if (OneIn(2)) shape.erase(shape.begin(), shape.begin() + Below(shape.size() + 1));
      if (!shape.empty() && OneIn(3)) shape[Below(shape.size())] = 1;
    } else {
      shape.resize(Pick<size_t>({rank_, rank_, rank_, 1, 2, Below(kMaxExampleRank + 1)}));
      for (Size& size : shape) size = DrawSize();
    }
    return last_shape_ = shape;
  }

  Shape DrawStatedShape(const std::vector<Extent>& extents) {
    Shape shape;
    for (const Extent& extent : extents) {
      Shape sizes(extent.is_run ? Below(extents.size() > 2 ? 3 : kMaxExampleRank) : 1);
      for (Size& size : sizes) size = extent.size ? *extent.size : DrawSize();
      if (extent.symbol) {
        std::optional<Shape>& known = symbols_[*extent.symbol];
        sizes = known ? *known : known.emplace(sizes);
      }
      shape.insert(shape.end(), sizes.begin(), sizes.end());
    }
    return shape;
  }

  // Variables that take the same dtypes get the same one. Mixtures are checked where they occur.
  Type DrawTensor(const Step& variable, const Example& example, const Type* first_item) {
    const DType dtype = variable.dtypes[dtype_turn_ % variable.dtypes.size()];
    Shape shape = variable.shape ? DrawStatedShape(*variable.shape) : DrawShape(example);
    if (first_item != nullptr && !OneIn(8)) {
      shape = first_item->shape;
      if (!shape.empty() && OneIn(2)) shape[Below(shape.size())] = DrawSize();
    }
    Type type = Type::Tensor(dtype, std::move(shape));
    type.requires_grad = IsFloat(dtype);
    return type;
  }

  Arg DrawAttribute(Sort sort, const Example& example) {
    const size_t rank = example.tensors.empty() ? 1 : Pick(example.tensors).shape.size();
    switch (sort) {
      case Sort::kNumber:
        if (!rule_.literals.empty() && OneIn(4)) return Pick(rule_.literals);
        return Pick<Arg>({0.3, 2, -1.5, 0.5, 3, 1e-5, 0, 1, -1, 2.5});
      case Sort::kInteger:
        return OneIn(2) ? DrawSize() : static_cast<int64_t>(Below(5)) - 1;
      case Sort::kAxis:
        return Below(rank + 1);
      case Sort::kAxes: {
        std::vector<size_t> axes(rank);
        std::iota(axes.begin(), axes.end(), 0);
        for (size_t i = 1; i < rank; ++i) std::swap(axes[i], axes[Below(i + 1)]);
        if (rank > 0 && OneIn(2)) axes.resize(1 + Below(rank));
        return Arg::List(axes);
      }
      case Sort::kSizes:
        if (OneIn(4)) return Arg::List(Shape(Below(3) + 1, static_cast<int64_t>(Below(3))));
        return OneIn(6) ? Arg::List({DrawSize(), -1}) : Arg::List(DrawShape(example));
      case Sort::kDType:
        return Pick<DType>({DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16});
      default:
        return OneIn(2);
    }
  }

  void Draw(StepId id, Example& example) {
    const Step& variable = rule_[id];
    std::optional<Type> first_item;
    for (size_t item = 0; item < example.bindings.CountOf(id); ++item) {
      if (variable.sort != Sort::kTensor) {
        example.bindings.Set(id, item, DrawAttribute(variable.sort, example));
        continue;
      }
      Type type = DrawTensor(variable, example, first_item ? &*first_item : nullptr);
      if (const Arg* earlier = example.bindings.Find(id, item)) {
        Type& old = example.tensors[earlier->get<Ref>().index];
        type.dtype = old.dtype;
        type.requires_grad = old.requires_grad;
        old = type;
      } else {
        example.bindings.Set(id, item, Ref{static_cast<uint32_t>(example.tensors.size())});
        example.tensors.push_back(type);
      }
      if (item == 0) first_item = std::move(type);
    }
  }

  const Rule& rule_;
  const OpTable& ops_;
  std::minstd_rand engine_;  // The standard fixes its numbers, but not those of distributions.
  std::vector<int64_t> mentioned_;
  std::vector<std::vector<StepId>> cones_;

  // What the sizes of one search have in common, which makes them likely to fit.
  int64_t size_ = 2;
  size_t rank_ = 0, dtype_turn_ = 0;
  bool is_uniform_ = false, uses_literals_ = false;
  std::vector<std::optional<Shape>> symbols_;
  Shape last_shape_;

  std::vector<Example> examples_;
  absl::flat_hash_set<std::string> seen_;
  size_t attempts_ = 0, searches_ = 0, repeats_ = 0;
  StepId furthest_ = 0;
  std::string refusal_ = "its tensors are too large to evaluate";
};

}  // namespace

std::vector<Example> GenerateExamples(const Rule& rule, const OpTable& ops) {
  return Generator(rule, ops).Run();
}

}  // namespace graphopt::rules
