#include "rules/resolve.h"

#include <algorithm>
#include <cmath>

#include "rules/fold.h"

namespace graphopt::rules {
namespace {

using Kind = Parameter::Kind;

// The parameters of each spelling that goes by the call's target.
std::vector<const std::vector<Parameter>*> SignaturesOf(const Syntax& syntax, const OpTable& ops) {
  const std::string target = CanonicalTarget(syntax.kind, syntax.target);
  std::vector<const std::vector<Parameter>*> signatures;
  for (const Op* op : ops.Named(target)) {
    for (const Spelling& spelling : op->spellings) {
      if (spelling.target != target) continue;
      signatures.push_back(spelling.parameters.empty() ? &op->schema.parameters
                                                       : &spelling.parameters);
    }
  }
  return signatures;
}

[[noreturn]] void RefuseOp(const Rule& rule, const Step& step) {
  constexpr std::string_view kAten = "aten.";
  const std::string target = CanonicalTarget(step.syntax.kind, step.syntax.target);
  const size_t prefix =
      step.text.starts_with(kAten) || !target.starts_with(kAten) ? 0 : kAten.size();
  std::vector<std::string> known;
  for (const Op& op : OpTable::BuiltIn().all()) {
    for (const Spelling& spelling : op.spellings) {
      if (prefix == 0 || spelling.target.starts_with(kAten))
        known.push_back(spelling.target.substr(prefix));
    }
  }
  const std::string name = target.substr(prefix), hint = Suggest(name, known);
  rule.Refuse(
      step.offset,
      fmt::format("unknown op '{}'{}", name,
                  hint.ends_with('?') ? hint : "; write a custom op as torch.ops.namespace.name"));
}

void CheckKeywords(const Rule& rule, const Step& step, const OpTable& ops) {
  if (step.syntax.kwargs.empty() || MayFold(step.syntax)) return;
  std::vector<std::string> known;
  for (const std::vector<Parameter>* signature : SignaturesOf(step.syntax, ops)) {
    for (const Parameter& parameter : *signature) {
      if (std::ranges::count(known, parameter.name) == 0) known.push_back(parameter.name);
    }
  }
  for (const auto& [keyword, arg] : step.syntax.kwargs) {
    const bool is_alias = keyword == "input" || keyword == "axis" || keyword == "keepdims";
    if (is_alias || std::ranges::count(known, keyword) > 0) continue;
    rule.Refuse(step.offset,
                fmt::format("unknown parameter '{}'{}", keyword, Suggest(keyword, known)));
  }
}

Sort SortOf(const Parameter& parameter, bool is_whole) {
  const bool is_list = parameter.is_list && is_whole;
  if (parameter.is_axis()) return is_list ? Sort::kAxes : Sort::kAxis;
  switch (parameter.kind) {
    case Kind::kTensor:
    case Kind::kTensorLike:
      return Sort::kTensor;
    case Kind::kScalar:
    case Kind::kFloat:
      return Sort::kNumber;
    case Kind::kInt:
      return is_list ? Sort::kSizes : Sort::kInteger;
    case Kind::kBool:
      return Sort::kFlag;
    case Kind::kDType:
      return Sort::kDType;
    default:
      return Sort::kUnstated;
  }
}

// Calls `visit` with each variable that the step passes, and each parameter that may take it.
template <class Visit>
void ForEachUse(const Rule& rule, const Step& step, const OpTable& ops, const Visit& visit) {
  const auto pass = [&](const Arg& arg, const Parameter& parameter, bool is_whole) {
    arg.ForEachRef([&](Ref ref) {
      if (rule[ref.index].kind == Step::Kind::kVariable)
        visit(ref.index, parameter, is_whole && arg.is<Ref>());
    });
  };
  const Args& args = step.syntax.args;
  for (const std::vector<Parameter>* signature : SignaturesOf(step.syntax, ops)) {
    const size_t positional = std::ranges::count(*signature, false, &Parameter::is_keyword_only);
    const bool is_spread = args.size() > positional;
    if (is_spread && (positional == 0 || !(*signature)[positional - 1].is_list)) continue;
    for (size_t i = 0; i < args.size(); ++i)
      pass(args[i], (*signature)[std::min(i, positional - 1)], !is_spread || i + 1 < positional);
    for (const auto& [keyword, arg] : step.syntax.kwargs) {
      const auto found =
          std::ranges::find(*signature, keyword == "axis" ? "dim" : keyword, &Parameter::name);
      if (found != signature->end()) pass(arg, *found, true);
    }
  }
}

// Among the overloads of one call, the first sort in the enum wins, so `pow(x, p)` takes a tensor.
// Among calls the one that is no tensor wins, since `mul` takes a number too.
void InferSorts(Rule& rule, const OpTable& ops) {
  std::vector<Sort> sorts(rule.signature.end);
  for (const Step& step : rule.steps) {
    if (step.kind != Step::Kind::kCall) continue;
    std::vector<Sort> here(sorts.size());
    ForEachUse(rule, step, ops, [&](StepId id, const Parameter& parameter, bool is_whole) {
      const Sort sort = SortOf(parameter, is_whole);
      if (sort != Sort::kUnstated && (here[id] == Sort::kUnstated || sort < here[id]))
        here[id] = sort;
      std::vector<DType>& dtypes = rule.steps[id].dtypes;
      if (sort != Sort::kTensor || !dtypes.empty()) return;
      if (parameter.name == "condition" || parameter.name == "mask") dtypes = {DType::kBool};
      if (parameter.name == "index" || parameter.name == "indices") dtypes = {DType::kInt64};
    });
    for (StepId id = 0; id < sorts.size(); ++id) {
      const bool narrows = sorts[id] == Sort::kAxes && here[id] == Sort::kAxis;
      if (narrows || sorts[id] <= Sort::kTensor)
        sorts[id] = std::max(here[id], narrows ? here[id] : sorts[id]);
    }
  }
  for (const StepId id : rule.signature.results) {
    Step& variable = rule.steps[id];
    if (variable.sort == Sort::kUnstated) variable.sort = std::max(sorts[id], Sort::kTensor);
    if (variable.dtypes.empty())
      variable.dtypes = {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16};
  }
}

void CheckCall(const Rule& rule, StepId id, const OpTable& ops) {
  const Step& step = rule[id];
  if (IsUnknownCall(step, ops)) {
    if (!step.syntax.target.starts_with("torch.ops.")) RefuseOp(rule, step);
    if (id >= rule.replacement.begin) return;
    rule.Refuse(
        step.offset,
        fmt::format(
            "a pattern cannot call the unknown op {}; load its plugin, or use the rule from Python",
            step.syntax.target));
  }
  CheckKeywords(rule, step, ops);
  for (const Op* op : ops.Named(CanonicalTarget(step.syntax.kind, step.syntax.target))) {
    if (op->name.starts_with("as_strided"))
      rule.Refuse(step.offset, "a rule holds for any strides, so it cannot call as_strided");
  }
}

void CollectLiterals(Rule& rule) {
  const auto collect = [&](const Arg& leaf) {
    if (!IsNumber(leaf)) return;
    const double number = ToNumber(leaf);
    if (std::isfinite(number) && std::ranges::count(rule.literals, number) == 0)
      rule.literals.push_back(number);
  };
  for (const Step& step : rule.steps) {
    for (const Arg& arg : step.syntax.args) arg.ForEachLeaf(collect);
    for (const auto& [keyword, arg] : step.syntax.kwargs) arg.ForEachLeaf(collect);
  }
}

}  // namespace

bool IsUnknownCall(const Step& step, const OpTable& ops) {
  return step.kind == Step::Kind::kCall && !MayFold(step.syntax) && !ops.Knows(step.syntax);
}

bool CallsCustomOp(const Rule& rule, const OpTable& ops) {
  return std::ranges::any_of(rule.steps, [&](const Step& step) {
    return std::ranges::any_of(ops.Named(CanonicalTarget(step.syntax.kind, step.syntax.target)),
                               [](const Op* op) { return op->is(Trait::kCustom); });
  });
}

void Resolve(Rule& rule, const OpTable& ops) {
  const std::vector<StepId>& results = rule.pattern.results;
  if (results.size() != rule.replacement.results.size()) {
    rule.Refuse(rule.offset, fmt::format("the pattern returns {} values, but the replacement {}",
                                         results.size(), rule.replacement.results.size()));
  }
  for (const StepId id : results) {
    if (id < rule.pattern.begin || std::ranges::count(results, id) > 1)
      rule.Refuse(rule[id].offset, "a pattern returns the results of its calls, each once");
  }
  for (StepId id = 0; id < rule.steps.size(); ++id) {
    if (rule[id].kind == Step::Kind::kCall) CheckCall(rule, id, ops);
  }
  InferSorts(rule, ops);
  CollectLiterals(rule);
}

}  // namespace graphopt::rules
