#include "ops/schema.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "ir/error.h"

namespace graphopt {
namespace {

using Kind = Parameter::Kind;

constexpr auto kKinds = std::to_array<std::pair<std::string_view, Kind>>({
    {"Tensor", Kind::kTensor},
    {"TensorLike", Kind::kTensorLike},
    {"Scalar", Kind::kScalar},
    {"int", Kind::kInt},
    {"SymInt", Kind::kInt},
    {"Axis", Kind::kAxis},
    {"NewAxis", Kind::kNewAxis},
    {"float", Kind::kFloat},
    {"bool", Kind::kBool},
    {"str", Kind::kString},
    {"ScalarType", Kind::kDType},
    {"Device", Kind::kDevice},
    {"Layout", Kind::kLayout},
    {"MemoryFormat", Kind::kMemoryFormat},
    {"Any", Kind::kAny},
});

// Splits at the commas outside brackets.
std::vector<std::string_view> SplitList(std::string_view text) {
  std::vector<std::string_view> items;
  while (!text.empty()) {
    size_t end = 0;
    for (int depth = 0; end < text.size() && (depth > 0 || text[end] != ','); ++end) {
      depth += text[end] == '[' ? 1 : text[end] == ']' ? -1 : 0;
    }
    items.push_back(text.substr(0, end));
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(", ", end)));
  }
  return items;
}

Arg ParseDefault(std::string_view text, const Parameter& parameter) {
  if (text.empty()) Fail("a default is missing after '='");
  if (text == "None") return {};
  if (text == "True" || text == "False") return text == "True";
  if (text.front() == '"' || text.front() == '\'')
    return std::string(text.substr(1, text.size() - 2));
  if (text.front() == '[') {
    Args items;
    for (const std::string_view item : SplitList(text.substr(1, text.size() - 2))) {
      items.push_back(ParseDefault(item, {.kind = parameter.kind}));
    }
    return Arg::List(items);
  }
  if (parameter.kind == Kind::kDType) return ParseDType(text);
  if (parameter.kind == Kind::kMemoryFormat) return Arg::MemoryFormat(std::string(text));
  double number = 0;
  if (!absl::SimpleAtod(std::string(text), &number)) Fail("cannot read the default '{}'", text);
  int64_t whole = 0;
  if (parameter.kind == Kind::kFloat || !absl::SimpleAtoi(std::string(text), &whole)) return number;
  const Arg integer = whole;
  return parameter.is_list ? Arg::List(Args(parameter.repeat, integer)) : integer;
}

void ParseType(std::string_view text, Parameter& parameter) {
  const std::string_view base = text.substr(0, text.find_first_of("(?["));
  const auto* kind = std::ranges::find(kKinds, base, [](const auto& row) { return row.first; });
  if (kind == kKinds.end()) Fail("unknown parameter type '{}'", text);
  parameter.kind = kind->second;
  parameter.is_aliased = text.find('(') != std::string_view::npos;
  parameter.is_written = text.find('!') != std::string_view::npos;
  parameter.is_optional = text.ends_with('?');
  if (const size_t bracket = text.find('['); bracket != std::string_view::npos) {
    parameter.is_list = true;
    parameter.has_optional_items = text[bracket - 1] == '?';
    if (bracket + 1 < text.size() && std::isdigit(text[bracket + 1]) != 0)
      parameter.repeat = text[bracket + 1] - '0';
  }
}

}  // namespace

int Schema::Find(std::string_view name) const {
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

std::vector<Parameter> ParseParameters(std::string_view text) {
  std::vector<Parameter> parameters;
  bool is_keyword_only = false;
  for (const std::string_view item : SplitList(text)) {
    if (item == "*") {
      is_keyword_only = true;
      continue;
    }
    const size_t equals = item.find('=');
    const std::string_view declaration = item.substr(0, equals);
    const size_t space = declaration.rfind(' ');
    if (space == std::string_view::npos) Fail("the parameter '{}' needs a type and a name", item);
    const std::string_view names = declaration.substr(space + 1);

    Parameter& parameter = parameters.emplace_back();
    parameter.name = names.substr(0, names.find(':'));
    parameter.passed_as = names.substr(names.find(':') + 1);
    parameter.is_keyword_only = is_keyword_only;
    ParseType(declaration.substr(0, space), parameter);
    if (equals != std::string_view::npos) {
      parameter.fallback = ParseDefault(item.substr(equals + 1), parameter);
    }
  }
  return parameters;
}

Schema ParseSchema(std::string_view text) {
  constexpr std::string_view kArrow = ") -> ";
  const size_t open = text.find('('), arrow = text.rfind(kArrow);
  if (arrow == std::string_view::npos) Fail("it has no ') -> ' before its results");
  const std::string_view results = text.substr(arrow + kArrow.size());

  Schema schema;
  schema.target = text.substr(0, open);
  const bool has_overloads = text.starts_with("aten.") || text.starts_with("prims.");
  if (has_overloads && std::ranges::count(schema.target, '.') == 1) schema.target += ".default";
  schema.parameters = ParseParameters(text.substr(open + 1, arrow - open - 1));
  schema.returns_tuple = (results.starts_with('(') && results != "()") || results.ends_with("[]");
  if (!results.ends_with("[]"))
    schema.result_count = results == "()" ? 0 : SplitList(results).size();
  return schema;
}

}  // namespace graphopt
