#include "rules/bindings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "rules/fold.h"

namespace graphopt::rules {
namespace {

std::string DescribeArguments(const Syntax& syntax, const Scope& scope) {
  std::vector<std::string> parts;
  const auto describe = [&](const Arg& arg) {
    return arg.is<Ref>() ? std::string(ShortName(scope.tensor(arg).dtype)) +
                               graphopt::ToString(scope.tensor(arg).shape)
                         : ToString(arg);
  };
  for (const Arg& arg : syntax.args) parts.push_back(describe(arg));
  for (const auto& [keyword, arg] : syntax.kwargs)
    parts.push_back(fmt::format("{}={}", keyword, describe(arg)));
  return fmt::format("({})", fmt::join(parts, ", "));
}

}  // namespace

const Arg* Bindings::Find(StepId id, size_t item) const {
  const size_t at = rule()[id].is_repeated ? item : 0;
  return at < values_[id].size() && values_[id][at] ? &*values_[id][at] : nullptr;
}

const Arg& Bindings::Get(StepId id, size_t item) const {
  const Arg* value = Find(id, item);
  if (value == nullptr) Fail("'{}' has no value here", rule()[id].text);
  return *value;
}

void Bindings::Set(StepId id, size_t item, std::optional<Arg> value) {
  const size_t at = rule()[id].is_repeated ? item : 0;
  if (at >= values_[id].size()) values_[id].resize(at + 1);
  values_[id][at] = std::move(value);
}

Args Bindings::Get(const std::vector<StepId>& ids) const {
  Args values;
  for (const StepId id : ids) {
    for (size_t item = 0; item < CountOf(id); ++item) values.push_back(Get(id, item));
  }
  return values;
}

Syntax Bindings::Fill(StepId id, size_t item) const {
  Syntax syntax = rule()[id].syntax;
  const auto value_of = [&](Ref ref) { return Get(ref.index, item); };
  for (Arg& arg : syntax.args) arg.ReplaceRefs(value_of);
  for (auto& [keyword, arg] : syntax.kwargs) arg.ReplaceRefs(value_of);
  return syntax;
}

Arg Bindings::Compute(StepId id, size_t item, Builder& builder) const {
  const Step& step = rule()[id];
  if (step.kind == Step::Kind::kList) {
    Args items;
    for (size_t i = 0; i < length; ++i) items.push_back(Fill(id, i).args.front());
    return Arg::List(items);
  }
  if (step.kind == Step::Kind::kItem) {
    const Arg& written = step.syntax.args.front();
    const Arg filled = written.is<Ref>() ? Arg() : Fill(id, item).args.front();
    const Arg& list = written.is<Ref>() ? Get(written.get<Ref>().index) : filled;
    if (!list.is_sequence() || list.items().size() != length)
      Fail("it is no list of {} items", length);
    return list.items()[item];
  }
  const Syntax syntax = Fill(id, item);
  if (std::optional<Arg> folded = Fold(syntax, &builder)) return *std::move(folded);
  std::optional<Call> call = builder.ops().Bind(syntax, builder);
  if (!call && !builder.ops().Knows(syntax))
    GiveUp("graphopt does not know the op {}", syntax.target);
  if (!call)
    GiveUp("no form of it that graphopt knows takes {}", DescribeArguments(syntax, builder));
  const Effects effects = EffectsOf({*call->op, call->args, builder, {}});
  if (effects.random) Fail("it draws random numbers, which a rule may not");
  if (!effects.is_pure()) Fail("it writes in place or has other effects, which a rule may not");
  Arg results = builder.Emit(*call->op, std::move(call->args));
  results.ForEachLeaf([&](const Arg& leaf) {
    const Type::Kind kind = leaf.is<Ref>() ? builder.type(leaf.get<Ref>()).kind : Type::Kind::kInt;
    if (kind != Type::Kind::kTensor && kind != Type::Kind::kNone)
      Fail("it gives no tensor; a rule reads sizes from x.shape, x.ndim or x.numel()");
  });
  return results;
}

void Bindings::ComputeStep(StepId id, Builder& builder) {
  if (rule()[id].kind == Step::Kind::kItem && length == 0) {
    const Arg list = Fill(id, 0).args.front();
    length = std::max<size_t>(list.is_sequence() ? list.items().size() : 0, 1);
  }
  for (size_t item = 0; item < CountOf(id); ++item) Set(id, item, Compute(id, item, builder));
}

void Bindings::ComputeBlock(const Block& block, Builder& builder) {
  for (const StepId id : block.steps()) {
    try {
      ComputeStep(id, builder);
    } catch (const Invalid& error) {
      Fail("`{}`: {}", rule()[id].text, error.what());
    } catch (const Undecided& error) {
      GiveUp("`{}`: {}", rule()[id].text, error.what());
    }
  }
}

bool Bindings::Unify(const Extent& extent, const Arg& value) {
  if (extent.size) return value == Arg(*extent.size);
  if (!extent.symbol) return true;
  if (Find(*extent.symbol) == nullptr) Set(*extent.symbol, 0, value);
  return Get(*extent.symbol) == value;
}

bool Bindings::Fits(const std::vector<Extent>& extents, const Shape& shape) {
  const bool has_run = std::ranges::any_of(extents, &Extent::is_run);
  const size_t fixed = extents.size() - (has_run ? 1 : 0);
  if (has_run ? shape.size() < fixed : shape.size() != fixed) return false;
  size_t axis = 0;
  return std::ranges::all_of(extents, [&](const Extent& extent) {
    const auto sizes =
        absl::MakeSpan(shape).subspan(axis, extent.is_run ? shape.size() - fixed : 1);
    axis += sizes.size();
    return Unify(extent, extent.is_run ? Arg::List(sizes) : sizes.front());
  });
}

std::optional<std::string> Bindings::BindSymbols(const Scope& scope) {
  for (const StepId id : rule().signature.steps()) {
    if (rule()[id].kind == Step::Kind::kSymbol) Set(id, 0, std::nullopt);
  }
  for (const StepId id : rule().signature.results) {
    const Step& variable = rule()[id];
    for (size_t item = 0; variable.sort == Sort::kTensor && item < CountOf(id); ++item) {
      const Type& type = scope.tensor(Get(id, item));
      const bool has_dtype = std::ranges::count(variable.dtypes, type.dtype) > 0;
      if (has_dtype && (!variable.shape || Fits(*variable.shape, type.shape))) continue;
      return fmt::format("'{}' is {}{}, which is not a {} that the rule takes", variable.text,
                         ShortName(type.dtype), graphopt::ToString(type.shape),
                         has_dtype ? "shape" : "dtype");
    }
  }
  return std::nullopt;
}

std::optional<std::string> Bindings::CheckConditions(Builder& builder) {
  try {
    ComputeBlock(rule().conditions, builder);
  } catch (const Error& error) {
    return fmt::format("a condition is not known to hold: {}", error.what());
  }
  for (const StepId id : rule().conditions.results) {
    bool holds = true;
    Get(id).ForEachLeaf([&](const Arg& leaf) { holds &= leaf == Arg(true); });
    if (!holds) return fmt::format("the condition `{}` is not true", rule()[id].text);
  }
  return std::nullopt;
}

}  // namespace graphopt::rules
