#include "ops/binding.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace graphopt {
namespace {

using Kind = Parameter::Kind;

// The keywords that PyTorch accepts in place of a schema's own.
constexpr auto kKeywordAliases = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"input", "self"},
    {"axis", "dim"},
    {"keepdims", "keepdim"},
    {"x", "self"},
    {"a", "self"},
    {"x1", "self"},
    {"x2", "other"},
});

int FindKeyword(const std::vector<Parameter>& parameters, std::string_view keyword) {
  const auto find = [&](std::string_view name) {
    return std::ranges::find(parameters, name, &Parameter::name);
  };
  auto found = find(keyword);
  for (const auto& [alias, name] : kKeywordAliases) {
    if (found == parameters.end() && keyword == alias) found = find(name);
  }
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

// Brings equivalent arguments to one form: tuples to lists, 8.0 to 8, "cpu" to a device.
class Coercion {
 public:
  Coercion(const Scope& operands, bool unknown_is_tensor)
      : operands_(operands), unknown_is_tensor_(unknown_is_tensor) {}

  std::optional<Arg> operator()(const Arg& arg, const Parameter& parameter) const {
    if (parameter.kind == Kind::kAny || (arg.is_none() && parameter.is_optional)) return arg;
    if (!parameter.is_list) return Item(arg, parameter.kind);
    if (!arg.is_sequence()) {
      const std::optional<Arg> item = Item(arg, parameter.kind);
      if (!item || parameter.repeat == 0) return std::nullopt;
      return Arg::List(Args(parameter.repeat, *item));
    }
    Compound list{Compound::Kind::kList};
    list.items.reserve(arg.items().size());
    for (const Arg& given : arg.items()) {
      std::optional<Arg> item =
          given.is_none() && parameter.has_optional_items ? given : Item(given, parameter.kind);
      if (!item) return std::nullopt;
      list.items.push_back(*std::move(item));
    }
    return list;
  }

 private:
  bool Holds(const Arg& arg, Type::Kind kind) const {
    return arg.is<Ref>() && operands_.type(arg.get<Ref>()).kind == kind;
  }
  bool IsTensor(const Arg& arg) const {
    return Holds(arg, Type::Kind::kTensor) ||
           (unknown_is_tensor_ && Holds(arg, Type::Kind::kUnknown));
  }
  bool IsInt(const Arg& arg) const { return arg.is<Size>() || Holds(arg, Type::Kind::kInt); }
  bool IsBool(const Arg& arg) const { return arg.is<bool>() || Holds(arg, Type::Kind::kBool); }
  bool IsReal(const Arg& arg) const {
    return IsInt(arg) || arg.is<Float>() || Holds(arg, Type::Kind::kFloat);
  }
  bool IsScalar(const Arg& arg) const {
    return IsReal(arg) || IsBool(arg) || arg.is(Compound::Kind::kComplex);
  }

  std::optional<Arg> Item(const Arg& arg, Kind kind) const {
    const auto keep_if = [&](bool matches) { return matches ? std::optional(arg) : std::nullopt; };
    switch (kind) {
      case Kind::kTensor:
        return keep_if(IsTensor(arg));
      case Kind::kTensorLike:
        return keep_if(IsTensor(arg) || IsScalar(arg));
      case Kind::kScalar:
        return keep_if(IsScalar(arg));
      case Kind::kInt:
      case Kind::kAxis:
      case Kind::kNewAxis:
        if (const std::optional<int64_t> whole = AsWholeNumber(arg)) return *whole;
        return keep_if(IsInt(arg));
      case Kind::kFloat:
        if (arg.is<Size>() && arg.get<Size>().is_constant()) return ToNumber(arg);
        return keep_if(IsReal(arg));
      case Kind::kBool:
        return keep_if(IsBool(arg));
      case Kind::kString:
        return keep_if(arg.is<std::string>());
      case Kind::kDType:
        return keep_if(arg.is<DType>());
      case Kind::kDevice:
        if (arg.is<std::string>()) return Named{Named::Kind::kDevice, arg.get<std::string>()};
        return keep_if(arg.is(Named::Kind::kDevice));
      case Kind::kLayout:
        return keep_if(arg.is(Named::Kind::kLayout));
      case Kind::kMemoryFormat:
        return keep_if(arg.is(Named::Kind::kMemoryFormat));
      case Kind::kAny:
        break;
    }
    return arg;
  }

  const Scope& operands_;
  bool unknown_is_tensor_;
};

Binding Wrong(std::string mismatch) { return {.mismatch = std::move(mismatch), .is_wrong = true}; }

// Places positional and keyword arguments, and fills in defaults.
Binding Place(const std::vector<Parameter>& parameters, const Syntax& syntax) {
  const size_t positional = std::ranges::count(parameters, false, &Parameter::is_keyword_only);
  std::vector<std::optional<Arg>> placed(parameters.size());
  std::copy_n(syntax.args.begin(), std::min(positional, syntax.args.size()), placed.begin());
  // A last parameter that is a list may be given as its items, as in `x.view(2, 3)`.
  const bool is_spread =
      positional > 0 && syntax.args.size() >= positional && parameters[positional - 1].is_list &&
      !parameters[positional - 1].fallback && !syntax.args[positional - 1].is_sequence() &&
      !syntax.args[positional - 1].is_none() &&
      (parameters[positional - 1].repeat == 0 || syntax.args.size() > positional);
  if (is_spread) {
    placed[positional - 1] = Arg::List(absl::MakeSpan(syntax.args).subspan(positional - 1));
  } else if (syntax.args.size() > positional) {
    return Wrong(fmt::format("it takes at most {} positional arguments, not {}", positional,
                             syntax.args.size()));
  }
  for (const auto& [keyword, arg] : syntax.kwargs) {
    const int index = FindKeyword(parameters, keyword);
    if (index < 0 && keyword == "out" && arg.is_none()) continue;
    if (index < 0) return Wrong(fmt::format("it has no parameter '{}'", keyword));
    if (placed[index]) return Wrong(fmt::format("'{}' is given twice", parameters[index].name));
    placed[index] = arg;
  }
  Args args;
  args.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    std::optional<Arg>& arg = placed[i];
    if (!arg) arg = parameters[i].fallback;
    if (!arg) return Wrong(fmt::format("the argument '{}' is missing", parameters[i].name));
    args.push_back(*std::move(arg));
  }
  return {.args = std::move(args)};
}

// From a spelling's own parameters to the op's.
Binding PassOn(const Spelling& spelling, Args given, const Schema& schema) {
  Args args;
  for (const Parameter& parameter : schema.parameters)
    args.push_back(parameter.fallback.value_or(Arg()));
  for (size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = spelling.parameters[i];
    const int index = schema.Find(parameter.passed_as);
    if (index >= 0) {
      if (!given[i].is_none() || schema.parameters[index].is_optional)
        args[index] = std::move(given[i]);
    } else if (!parameter.name.starts_with('_') && given[i] != parameter.fallback) {
      return {.mismatch = fmt::format("'{}' is not at its default", parameter.name)};
    }
  }
  return {.args = std::move(args)};
}

}  // namespace

std::optional<int64_t> AsWholeNumber(const Arg& arg) {
  if (arg.is<Size>() && arg.get<Size>().is_constant()) return arg.get<Size>().constant();
  const Float* number = arg.get_if<Float>();
  if (number == nullptr || std::abs(number->value) > 0x1p53 ||
      number->value != std::trunc(number->value)) {
    return std::nullopt;
  }
  return static_cast<int64_t>(number->value);
}

Binding BindArguments(const Op& op, const Spelling& spelling, const Syntax& syntax,
                      const Scope& operands, bool takes_tensors) {
  const bool has_own = !spelling.parameters.empty();
  const std::vector<Parameter>& parameters = has_own ? spelling.parameters : op.schema.parameters;
  Binding binding = Place(parameters, syntax);
  if (!binding.args) return binding;
  for (size_t i = 0; i < parameters.size(); ++i) {
    Arg& arg = (*binding.args)[i];
    std::optional<Arg> coerced = Coercion(operands, takes_tensors && i == 0)(arg, parameters[i]);
    if (!coerced) {
      // PyTorch takes more than we do: 0-d tensors for numbers, and some numbers for tensors.
      bool is_plausible =
          parameters[i].kind == Kind::kTensor && (arg.is<Size>() || arg.is<Float>());
      arg.ForEachRef([&](Ref) { is_plausible = true; });
      return {.mismatch = fmt::format("the argument '{}' has the wrong type", parameters[i].name),
              .is_wrong = !is_plausible && !arg.is_none()};
    }
    arg = *std::move(coerced);
  }
  return has_own ? PassOn(spelling, *std::move(binding.args), op.schema) : binding;
}

}  // namespace graphopt
