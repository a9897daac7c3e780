#include "rules/forms.h"

#include <algorithm>

#include "rules/fold.h"
#include "rules/terms.h"

namespace graphopt::rules {
namespace {

constexpr size_t kMaxForms = 16, kMaxFormCalls = 256;

class FormReader {
 public:
  FormReader(const Bindings& bindings, const Step& step, const Terms& terms)
      : bindings_(bindings), step_(step), terms_(terms) {}

  Form Read(const Arg& term) {
    const Call* call = terms_.CallOf(term);
    if (call == nullptr) return LeafOf(term);
    if (IsTransparent(*call->op)) return Read(call->args.front());
    if (++calls_ > kMaxFormCalls) GiveUp("it expands to too many calls");
    Form form{.op = call->op, .constant = ConstantOf(*call)};
    Arg::List(call->args).ForEachRef([&](Ref ref) {
      Form operand = Read(ref);
      if (!operand.is_list || form.operands.empty() || form.operands.back() != operand)
        form.operands.push_back(std::move(operand));
    });
    return form;
  }

 private:
  Form LeafOf(const Arg& term) const {
    Form leaf;
    step_.ForEachOperand([&](StepId operand) {
      const Arg& value = bindings_.Get(operand);
      value.ForEachRef([&](Ref ref) {
        if (Arg(ref) == term) leaf = {.step = operand, .is_list = !value.is<Ref>()};
      });
    });
    return leaf;
  }

  // Only one that the step spells out is the same in every use.
  std::optional<float> ConstantOf(const Call& call) const {
    bool has_attributes = false;
    step_.ForEachOperand(
        [&](StepId operand) { has_attributes |= !bindings_.Get(operand).is<Ref>(); });
    if (has_attributes || !call.op->is(Trait::kPointwise)) return std::nullopt;
    for (const Arg& arg : call.args) {
      const auto is_it = [&](const auto& keyword) { return keyword.second == arg; };
      if (IsNumber(arg) && !std::isnan(ToNumber(arg)) &&
          (std::ranges::count(step_.syntax.args, arg) > 0 ||
           std::ranges::any_of(step_.syntax.kwargs, is_it)))
        return RoundTo(DType::kFloat32, ToNumber(arg));
    }
    return std::nullopt;
  }

  const Bindings& bindings_;
  const Step& step_;
  const Terms& terms_;
  size_t calls_ = 0;
};

void LearnStep(Step& step, StepId id, const TypedPattern& typed) {
  for (const Terms::Depth depth : {Terms::Depth::kNormal, Terms::Depth::kLowered}) {
    try {
      Terms terms(typed.ops(), typed, {}, depth);
      const Arg term = typed.bindings.Compute(id, 0, terms);
      if (!term.is<Ref>() && (term.items().empty() || !term.items().front().is<Ref>())) continue;
      Form form = FormReader(typed.bindings, step, terms)
                      .Read(term.is<Ref>() ? term : term.items().front());
      if (std::ranges::count(step.forms, form) == 0 && step.forms.size() < kMaxForms)
        step.forms.push_back(std::move(form));
    } catch (const Error&) {  // A graph would not have this form either.
    }
  }
}

Step::Yield YieldOf(const Rule& rule, StepId id, const TypedPattern& typed) {
  const Step& step = rule[id];
  if (step.kind == Step::Kind::kList || !HasTensors(typed.bindings.Get(id)))
    return Step::Yield::kLiteral;
  if (step.kind == Step::Kind::kCall && !Fold(typed.bindings.Fill(id, 0), &typed))
    return Step::Yield::kOp;
  const Ref* list = step.syntax.args.front().get_if<Ref>();
  if (list == nullptr || rule[list->index].yield != Step::Yield::kOp ||
      !typed.bindings.Get(id).is<Ref>())
    rule.Refuse(step.offset,
                "a pattern can pick tensors only from a call's results, and one at a time");
  return Step::Yield::kOneResult;
}

void MarkReached(const Rule& rule, StepId id, std::vector<bool>& is_reached);

void MarkReached(const Rule& rule, const Form& form, std::vector<bool>& is_reached) {
  if (form.op == nullptr) MarkReached(rule, form.step, is_reached);
  for (const Form& operand : form.operands) MarkReached(rule, operand, is_reached);
}

// The matcher comes to a tensor as a call's operand, and to an attribute as a call's argument.
void MarkReached(const Rule& rule, StepId id, std::vector<bool>& is_reached) {
  if (is_reached[id]) return;
  is_reached[id] = true;
  const Step& step = rule[id];
  for (const Form& form : step.forms) MarkReached(rule, form, is_reached);
  step.ForEachOperand([&](StepId operand) {
    const bool is_attribute =
        rule[operand].kind == Step::Kind::kVariable && rule[operand].sort != Sort::kTensor;
    if (step.yield != Step::Yield::kOp || is_attribute) MarkReached(rule, operand, is_reached);
  });
}

void CheckAllAreReached(const Rule& rule) {
  std::vector<bool> is_reached(rule.steps.size());
  for (const StepId id : rule.pattern.results) MarkReached(rule, id, is_reached);
  for (StepId id = 0; id < rule.pattern.end; ++id) {
    const Step& step = rule[id];
    if (is_reached[id]) continue;
    if (step.yield == Step::Yield::kOp)
      rule.Refuse(step.offset,
                  fmt::format("no result of the pattern is computed from `{}`", step.text));
    if (step.kind == Step::Kind::kVariable)
      rule.Refuse(
          step.offset,
          fmt::format(
              "the pattern passes '{}' to no call as it is, so a graph cannot give its value",
              step.text));
  }
}

// Whether the results hang together through tensors, so that one leads to the others.
bool IsConnected(const Rule& rule) {
  std::vector<bool> is_found(rule.steps.size());
  std::vector<StepId> rest = rule.pattern.results;
  const auto joins = [&](StepId result) {
    std::vector<bool> is_reached(rule.steps.size());
    MarkReached(rule, result, is_reached);
    bool shares = result == rule.pattern.results.front();
    for (StepId id = 0; id < is_found.size(); ++id)
      shares |= is_found[id] && is_reached[id] &&
                (rule[id].sort == Sort::kTensor || rule[id].yield == Step::Yield::kOp);
    if (shares) MarkReached(rule, result, is_found);
    return shares;
  };
  while (std::erase_if(rest, joins) > 0) continue;
  return rest.empty();
}

}  // namespace

void LearnForms(Rule& rule, const OpTable& ops, const std::vector<Example>& examples) {
  for (const Example& example : examples) {
    const TypedPattern typed(ops, example);
    const bool is_first = &example == &examples.front();
    bool may_vary = false;
    for (const StepId id : rule.pattern.steps()) {
      Step& step = rule.steps[id];
      if (is_first) step.yield = YieldOf(rule, id, typed);
      if (step.yield != Step::Yield::kOp) continue;
      const Op* op = ops.Bind(typed.bindings.Fill(id, 0), typed).value().op;
      may_vary |= static_cast<bool>(op->expansion());
      if (is_first || op->expansion()) LearnStep(step, id, typed);
    }
    for (const StepId id : rule.pattern.results) {
      if (!typed.bindings.Get(id).is<Ref>())
        rule.Refuse(rule[id].offset,
                    fmt::format("`{}` is returned, but is not one tensor", rule[id].text));
    }
    if (!may_vary) break;
  }
  CheckAllAreReached(rule);
  if (!IsConnected(rule)) rule.Refuse(rule.offset, "the pattern's results share no tensor");
}

}  // namespace graphopt::rules
