#include "ops/op_table.h"

#include <algorithm>
#include <array>

#include "ops/binding.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

constexpr std::string_view kAten = "aten.", kOps = "torch.ops.";

// Gives a new entry its short name and the spellings that follow from its schema.
void NameOp(Op& op) {
  constexpr std::string_view kDefault = ".default";
  std::string_view name = op.schema.target;
  op.Spelled(name);
  if (name.ends_with(kDefault)) name.remove_suffix(kDefault.size());
  if (name.starts_with(kAten)) {
    name.remove_prefix(kAten.size());
    const std::string_view base = name.substr(0, name.find('.'));
    op.Spelled(fmt::format("aten.{}", base)).Spelled(fmt::format("torch.{}", base));
    if (op.schema.Find("self") == 0) op.Spelled(fmt::format(".{}", base));
  } else if (name.starts_with(kOps)) {
    name.remove_prefix(kOps.size());
    const std::string_view base = name.substr(0, name.find('.', name.find('.') + 1));
    op.Spelled(op.schema.target.substr(kOps.size())).Spelled(base);
    op.Spelled(fmt::format("{}{}", kOps, base));
  } else if (name != op.schema.target) {
    op.Spelled(name);
  }
  op.name = name;
  if (name.ends_with(".Scalar")) op.overhead = 2;  // It wraps the number in a tensor.
}

Results InPlaceType(const Invocation& call) {
  const Op& functional = *call.op().functional;
  const Type& self = call.scope().tensor(call.args().front());
  if (!functional.type_rule) return {self};
  const Type result =
      functional.type_rule({functional, call.args(), call.scope(), call.mode()}).front();
  if (!AssumeEqualShapes(result.shape, self.shape) ||
      CategoryOf(result.dtype) > CategoryOf(self.dtype)) {
    Fail("a result of {} cannot be stored in {}", ToString(result), ToString(self));
  }
  return {self};
}

void InPlaceKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Arg result =
      call.machine().Emit(*call.op().functional, Args(call.args().begin(), call.args().end()));
  results[0] = call.data(call.args().front());
  results[0].Write(call.data(result).Read());
}

bool PassesWrapper(const Spelling& spelling, const Invocation& call) {
  if (!call.op().wrapper_check || !spelling.target.starts_with("torch.nn.functional.")) return true;
  try {
    return call.op().wrapper_check(call);
  } catch (const Undecided&) {
    return false;
  }
}

}  // namespace

const OpTable& OpTable::BuiltIn() {
  static const OpTable* const kTable = [] {
    auto* table = new OpTable;
    AddBuiltInOps(*table);

    table->IndexSpellings();
    return table;
  }();
  return *kTable;
}

std::shared_ptr<OpTable> OpTable::Extending(std::shared_ptr<const OpTable> base) {
  auto table = std::make_shared<OpTable>();
  table->by_name_ = base->by_name_;
  table->by_target_ = base->by_target_;
  table->base_ = std::move(base);
  return table;
}

Op& OpTable::Add(std::string_view schema) {
  Op& op = ops_.emplace_back();
  op.schema = ParseSchema(schema);
  NameOp(op);
  return op;
}

Op& OpTable::AddInPlace(const Op& functional, std::string_view overload) {
  Op& op = ops_.emplace_back();
  op.schema = functional.schema;
  const std::string_view target = functional.schema.target;
  const size_t dot = target.rfind('.');
  op.schema.target = fmt::format("{}_.{}", target.substr(0, dot),
                                 overload.empty() ? target.substr(dot + 1) : overload);
  op.schema.parameters.front().kind = Parameter::Kind::kTensor;
  op.schema.parameters.front().is_aliased = op.schema.parameters.front().is_written = true;
  op.functional = &functional;
  NameOp(op);
  for (Spelling spelling : functional.spellings) {
    const auto flag = std::ranges::find(spelling.parameters, "inplace", &Parameter::name);
    if (flag == spelling.parameters.end()) continue;
    flag->fallback = true;
    op.spellings.push_back(std::move(spelling));
  }
  if (functional.is(Trait::kChecksData)) op.Is(Trait::kChecksData);
  op.roles = functional.roles;
  op.wrapper_check = functional.wrapper_check;
  op.WithEffects([&functional](const Invocation& call, Effects& effects) {
    effects.random = EffectsOf({functional, call.args(), call.scope(), call.mode()}).random;
  });
  return op.Typed(InPlaceType, StrideUse::kPropagated).Evaluated(InPlaceKernel);
}

void OpTable::IndexSpellings() {
  for (const Op& op : ops_) {
    if (!by_name_.emplace(op.name, &op).second)
      Fail("duplicate name: there is already an op {}", op.name);
    for (const Spelling& spelling : op.spellings) {
      by_target_[spelling.target].push_back({&op, &spelling});
    }
  }
}

const Op& OpTable::operator[](std::string_view name) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) throw std::logic_error(fmt::format("no op is named {}", name));
  return *found->second;
}

const std::vector<OpTable::Candidate>* OpTable::Candidates(const Syntax& syntax) const {
  if (syntax.kind != NodeKind::kCallFunction && syntax.kind != NodeKind::kCallMethod)
    return nullptr;
  const auto found = by_target_.find(CanonicalTarget(syntax.kind, syntax.target));
  return found == by_target_.end() ? nullptr : &found->second;
}

std::vector<const Op*> OpTable::Named(std::string_view target) const {
  std::vector<const Op*> ops;
  if (const auto* candidates = Candidates({.target = std::string(target)}))
    std::ranges::transform(*candidates, std::back_inserter(ops), &Candidate::op);
  return ops;
}

bool OpTable::Knows(const Syntax& syntax) const { return Candidates(syntax) != nullptr; }

std::optional<Call> OpTable::Bind(const Syntax& syntax, const Scope& operands) const {
  const std::vector<Candidate>* candidates = Candidates(syntax);
  if (candidates == nullptr) return std::nullopt;
  for (const auto& [op, spelling] : *candidates) {
    const bool is_exact = spelling == &op->spellings.front() && op->is_overload();
    // A method or an operator could belong to any Python object.
    const bool takes_tensors = is_exact || spelling->target.starts_with("torch.");
    Binding binding = BindArguments(*op, *spelling, syntax, operands, takes_tensors);
    if (binding.args && !PassesWrapper(*spelling, {*op, *binding.args, operands, {}})) continue;
    if (binding.args) return Call{op, *std::move(binding.args)};
    if (is_exact && binding.is_wrong) Fail("{}", binding.mismatch);
  }
  const std::vector<Parameter>& parameters = candidates->front().op->schema.parameters;
  if (!syntax.args.empty() && !parameters.empty() &&
      parameters[0].kind == Parameter::Kind::kTensor &&
      !candidates->front().spelling->target.starts_with("operator.")) {
    syntax.args[0].ForEachLeaf([](const Arg& leaf) {
      if (!leaf.is<std::string>()) return;
      Fail(R"(it takes a tensor, not the string "{0}"; a node is written {{"node": "{0}"}})",
           leaf.get<std::string>());
    });
  }
  return std::nullopt;
}

std::string CanonicalTarget(NodeKind kind, std::string_view target) {
  if (kind == NodeKind::kCallMethod) return fmt::format(".{}", target);
  constexpr auto kPrefixes = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"torch.ops.aten.", kAten},
      {"torch.ops.prims.", "prims."},
      {"_operator.", "operator."},
      {"torch.Tensor.", "."},
      {"torch.functional.", "torch."},
      {"torch._C._nn.", "torch.nn.functional."},
      {"F.", "torch.nn.functional."},
  });
  for (const auto& [from, to] : kPrefixes) {
    if (target.starts_with(from)) return fmt::format("{}{}", to, target.substr(from.size()));
  }
  return std::string(target);
}

Syntax Spell(const Call& call) {
  const std::vector<Parameter>& parameters = call.op->schema.parameters;
  Syntax syntax{.target = call.op->schema.target};
  if (syntax.target.starts_with("prims.")) syntax.target.insert(0, kOps);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].is_keyword_only) {
      syntax.args.push_back(call.args[i]);
    } else if (call.args[i] != parameters[i].fallback) {
      syntax.kwargs.emplace_back(parameters[i].name, call.args[i]);
    }
  }
  // An axis is always spelled out: readers look for it, and defaults differ from op to op.
  while (!syntax.args.empty()) {
    const Parameter& last = parameters[syntax.args.size() - 1];
    if (last.is_axis() || syntax.args.back() != last.fallback) break;
    syntax.args.pop_back();
  }
  return syntax;
}

bool ChangesMetadataInPlace(const Syntax& syntax) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {".t_", ".transpose_", ".swapaxes_", ".swapdims_", ".squeeze_", ".unsqueeze_", ".resize_",
       ".resize_as_", ".as_strided_", ".set_", ".detach_", ".requires_grad_"});
  if (syntax.args.empty() || !syntax.args[0].is<Ref>()) return false;
  if (!syntax.target.ends_with('_') && syntax.target.find("_.") == std::string::npos) return false;
  const std::string target = CanonicalTarget(syntax.kind, syntax.target);
  const size_t dot = target.find('.');
  if (dot != 0 && !target.starts_with("aten.") && !target.starts_with("torch.")) return false;
  return std::ranges::count(kNames, target.substr(dot, target.find('.', dot + 1) - dot)) > 0;
}

}  // namespace graphopt
