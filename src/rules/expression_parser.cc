#include "rules/expression_parser.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <numbers>

#include "rules/fold.h"

namespace graphopt::rules {
namespace {

constexpr size_t kMaxSteps = 256;  // The matcher recurses over them.
constexpr size_t kMaxItems = 256, kMaxText = 80;

struct Operator {
  size_t level;
  std::string_view token, name;
};
// A token comes before those that it starts with.
constexpr auto kOperators = std::to_array<Operator>({{0, "==", "eq"},
                                                     {0, "!=", "ne"},
                                                     {0, "<=", "le"},
                                                     {0, ">=", "ge"},
                                                     {0, "<", "lt"},
                                                     {0, ">", "gt"},
                                                     {1, "+", "add"},
                                                     {1, "-", "sub"},
                                                     {2, "*", "mul"},
                                                     {2, "//", "floordiv"},
                                                     {2, "/", "truediv"},
                                                     {2, "%", "mod"},
                                                     {2, "@", "matmul"}});
constexpr size_t kLevels = 3;

Syntax OperatorCall(std::string_view name, Args args) {
  return {.target = fmt::format("operator.{}", name), .args = std::move(args)};
}

size_t CountParts(const Arg& arg) {
  size_t parts = 1;
  if (!arg.is<Compound>()) return parts;
  for (const Arg& item : arg.items()) parts += CountParts(item);
  return parts;
}

}  // namespace

std::string ExpressionParser::TextFrom(size_t offset) {
  std::string text;
  for (const char each :
       std::string_view(rule_.source->text).substr(offset, in_.TokenEnd() - offset)) {
    const bool starts_character = (static_cast<unsigned char>(each) & 0xC0) != 0x80;
    if (each == '#' || (text.size() >= kMaxText && starts_character)) return text + "...";
    const bool is_space = std::isspace(static_cast<unsigned char>(each)) != 0;
    if (!is_space || !text.ends_with(' ')) text += is_space ? ' ' : each;
  }
  return text;
}

Arg ExpressionParser::AddStep(Step step) {
  step.ForEachOperand([&](StepId operand) {
    step.is_repeated |= step.kind == Step::Kind::kCall && rule_[operand].is_repeated;
  });
  for (StepId id = block_begin_; step.kind >= Step::Kind::kCall && id < rule_.steps.size(); ++id) {
    if (rule_[id].kind == step.kind && rule_[id].syntax == step.syntax) return Ref{id};
  }
  if (rule_.steps.size() == kMaxSteps) Fail("a rule has over {} variables and calls", kMaxSteps);
  rule_.steps.push_back(std::move(step));
  return Ref{static_cast<StepId>(rule_.steps.size() - 1)};
}

Arg ExpressionParser::AddCall(size_t offset, Syntax syntax) {
  Step step{.offset = offset, .text = TextFrom(offset), .syntax = std::move(syntax)};
  bool is_constant = true;
  step.ForEachOperand([&](StepId) { is_constant = false; });
  std::optional<Arg> value = is_constant ? Fold(step.syntax, nullptr) : std::nullopt;
  return value ? *std::move(value) : AddStep(std::move(step));
}

Arg ExpressionParser::ParseArg() {
  const Scanner::Nested nested(in_);
  Arg arg = ParseInfix(0);
  // A name stands for a copy, so lists of lists could double at each line.
  if (CountParts(arg) > kMaxItems) Fail("a list has over {} items", kMaxItems);
  return arg;
}

Arg ExpressionParser::ParseInfix(size_t level) {
  if (level == kLevels) return ParseUnary();
  const size_t offset = in_.TokenStart();
  Arg left = ParseInfix(level + 1);
  for (std::string_view name = TakeOperator(level); !name.empty(); name = TakeOperator(level)) {
    left = AddCall(offset, OperatorCall(name, {left, ParseInfix(level + 1)}));
    if (level == 0 && !TakeOperator(level).empty()) Fail("write each comparison by itself");
  }
  return left;
}

std::string_view ExpressionParser::TakeOperator(size_t level) {
  for (const Operator& each : kOperators) {
    if (each.level == level && in_.Take(each.token)) return each.name;
  }
  return {};
}

Arg ExpressionParser::ParseUnary() {
  const Scanner::Nested nested(in_);
  const size_t offset = in_.TokenStart();
  if (in_.Take("-")) return AddCall(offset, OperatorCall("neg", {ParseUnary()}));
  Arg base = ParsePostfix();
  return in_.Take("**") ? AddCall(offset, OperatorCall("pow", {base, ParseUnary()})) : base;
}

Arg ExpressionParser::ParsePostfix() {
  const size_t offset = in_.TokenStart();
  Arg value = ParsePrimary();
  while (in_.Peek() == '.' || in_.Peek() == '[') {
    if (in_.Take("[")) {
      value = AddCall(offset, OperatorCall("getitem", {value, ParseSubscript()}));
      continue;
    }
    Syntax call = ParseTarget();
    if (in_.Peek() == '(') {
      call.args = {value};
      ParseArguments(call);
    } else {
      call = {.target = "builtins.getattr", .args = {value, call.target}};
    }
    value = AddCall(offset, std::move(call));
  }
  return value;
}

Arg ExpressionParser::ParseSubscript() {
  Args keys;
  in_.ListUntil("]", [&] {
    Args bounds;
    do {
      const bool is_left_out =
          in_.Peek() == ':' || (!bounds.empty() && (in_.Peek() == ',' || in_.Peek() == ']'));
      bounds.push_back(is_left_out ? Arg() : ParseArg());
    } while (bounds.size() < 3 && in_.Take(":"));
    if (bounds.size() == 1) return keys.push_back(bounds.front());
    bounds.resize(3);
    keys.emplace_back(Compound{Compound::Kind::kSlice, bounds});
  });
  return keys.size() == 1 ? keys.front() : Compound{Compound::Kind::kTuple, keys};
}

Arg ExpressionParser::ParsePrimary() {
  const size_t offset = in_.TokenStart();
  if (in_.Take("[")) return ParseList(offset);
  if (in_.Take("(")) {
    if (in_.Take(")")) return Compound{Compound::Kind::kTuple};
    Arg first = ParseArg();
    if (in_.Take(")")) return first;
    if (!in_.Take(",")) in_.Expected("')'");
    Args items = ParseItems(")");
    items.insert(items.begin(), std::move(first));
    return Compound{Compound::Kind::kTuple, std::move(items)};
  }
  Scanner ahead = in_;
  if (ahead.Take(".") && !ahead.PeekIdentifier().empty()) return ParseNameOrCall();
  const char next = in_.Peek();
  if (next == '\'') Fail("a string takes double quotes");
  if (in_.PeekIdentifier().empty() && next != '"' && next != '.' &&
      std::isdigit(static_cast<unsigned char>(next)) == 0)
    in_.Expected("a value");
  std::optional<Arg> literal = TakeLiteral();
  return literal ? *std::move(literal) : ParseNameOrCall();
}

Arg ExpressionParser::ParseNameOrCall() {
  const size_t offset = in_.TokenStart();
  const Scanner start = in_;
  const std::string_view word = in_.PeekIdentifier();
  if (!word.empty()) in_.Identifier();
  if (const auto named = names_.find(word); named != names_.end() && in_.Peek() != '(') {
    const Ref* ref = named->second.get_if<Ref>();
    const bool is_whole_list =
        ref != nullptr && rule_[ref->index].is_repeated && rule_[ref->index].text == word;
    return is_whole_list ? ListOf(offset, *ref) : named->second;
  }
  if (in_.Take("(")) {
    if (std::optional<Arg> named = ParseNamed(word)) return *std::move(named);
  }
  in_ = start;
  Syntax call = ParseTarget();
  if (in_.Peek() != '(' || hidden_names_.contains(call.target.substr(0, call.target.find('.')))) {
    in_ = start;
    return ParseConstant();
  }
  if (word == "len") call.target = "builtins.len";
  ParseArguments(call);
  return AddCall(offset, std::move(call));
}

Arg ExpressionParser::ParseConstant() {
  const Scanner start = in_;
  std::string name(in_.Identifier());
  const bool is_dotted = (name == "torch" || name == "math") && in_.Take(".");
  if (is_dotted) name += fmt::format(".{}", in_.Identifier());
  if (const std::optional<DType> dtype = FindDType(name)) return *dtype;
  if (name == "math.pi") return std::numbers::pi;
  if (name == "math.inf") return HUGE_VAL;
  if (name.starts_with("torch.") &&
      (name.ends_with("_format") || name.starts_with("torch.channels_last")))
    return Arg::MemoryFormat(WithoutTorch(name));
  in_ = start;
  if (name.starts_with("torch.")) return ParseDType(name);
  if (hidden_names_.contains(name))
    Fail("'{}' is the pattern's, and a replacement sees only the rule's variables", name);
  std::vector<std::string> known;
  for (const auto& [each, value] : names_) known.push_back(each);
  Fail("unknown name '{}'{}", name, Suggest(name, known));
}

Arg ExpressionParser::ListOf(size_t offset, const Arg& item) {
  return AddStep({.kind = Step::Kind::kList,
                  .offset = offset,
                  .text = TextFrom(offset),
                  .syntax = {.args = {item}}});
}

// The names of a comprehension's loop come after their uses, so the loop is read first.
Arg ExpressionParser::ParseList(size_t offset) {
  const Scanner body = in_;
  if (!SkipToFor()) {
    in_ = body;
    return Compound{Compound::Kind::kList, ParseItems("]")};
  }
  if (std::exchange(is_in_comprehension_, true)) Fail("a comprehension cannot hold another");
  const auto outer_names = names_;
  ParseLoop();
  in_.Expect("]");
  const Scanner end = std::exchange(in_, body);
  const Arg item = ParseArg();
  in_.Expect("for");
  in_ = end;
  names_ = outer_names;
  is_in_comprehension_ = false;
  return ListOf(offset, item);
}

bool ExpressionParser::SkipToFor() {
  for (int depth = 0; depth >= 0 && !in_.AtEnd() && (depth > 0 || in_.Peek() != ',');) {
    const char next = in_.Peek();
    if (next == '"') {
      in_.String();
    } else if (!in_.PeekIdentifier().empty()) {
      if (in_.Identifier() == "for" && depth == 0) return true;
    } else {
      depth += next == '(' || next == '[' ? 1 : next == ')' || next == ']' ? -1 : 0;
      in_.SkipCharacter();
    }
  }
  return false;
}

// `x in xs`, or `x, w in zip(xs, ws)`.
void ExpressionParser::ParseLoop() {
  std::vector<std::string> names;
  do {
    names.emplace_back(in_.Identifier());
  } while (in_.Take(","));
  in_.Expect("in");
  const size_t offset = in_.TokenStart();
  Args lists;
  if (in_.Take("zip")) {
    ParenthesizedList([&] { lists.push_back(ParseArg()); });
  } else {
    lists.push_back(ParseArg());
  }
  if (lists.size() != names.size())
    Fail("there are {} names for {} lists", names.size(), lists.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const Ref* ref = lists[i].get_if<Ref>();
    const bool is_spelled_out = ref != nullptr && rule_[ref->index].kind == Step::Kind::kList;
    names_[names[i]] = is_spelled_out ? rule_[ref->index].syntax.args.front()
                                      : AddStep({.kind = Step::Kind::kItem,
                                                 .offset = offset,
                                                 .text = "each of " + TextFrom(offset),
                                                 .is_repeated = true,
                                                 .syntax = {.args = {lists[i]}}});
  }
}

}  // namespace graphopt::rules
