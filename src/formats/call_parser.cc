#include "formats/call_parser.h"

#include <algorithm>

#include "formats/record.h"

namespace graphopt {

Syntax CallParser::ParseTarget() {
  if (in_.Take(".")) return {.kind = NodeKind::kCallMethod, .target = ParseWord()};
  if (in_.Peek() == '"') return {.target = in_.String()};
  Syntax syntax{.target = std::string(in_.Identifier())};
  if (in_.Peek() != '.') syntax.target.insert(0, "aten.");
  while (in_.Take(".")) syntax.target += fmt::format(".{}", in_.Identifier());
  return syntax;
}

void CallParser::ParseArguments(Syntax& syntax) {
  Once keywords("keyword");
  ParenthesizedList([&] {
    if (const std::optional<std::string> keyword = TakeKeyword()) {
      keywords(*keyword);
      syntax.kwargs.emplace_back(*keyword, ParseArg());
    } else {
      if (!syntax.kwargs.empty()) in_.Expected("a keyword");
      syntax.args.push_back(ParseArg());
    }
  });
}

Args CallParser::ParseItems(std::string_view close) {
  Args items;
  in_.ListUntil(close, [&] { items.push_back(ParseArg()); });
  return items;
}

std::optional<Arg> CallParser::TakeLiteral() {
  if (in_.Take("...")) return Named{Named::Kind::kEllipsis};
  if (in_.Take("None")) return Arg();
  if (in_.Take("True")) return true;
  if (in_.Take("False")) return false;
  if (in_.Peek() == '"') return in_.String();
  const std::string_view word = in_.PeekIdentifier();
  if (word.empty() || word == "inf" || word == "nan") return in_.Number();
  return std::nullopt;
}

std::optional<Arg> CallParser::ParseNamed(std::string_view word) {
  const auto* kind = std::ranges::find(kNamedKindNames, word);
  if (kind == kNamedKindNames.end()) return std::nullopt;
  Named named{Named::Kind(kind - kNamedKindNames.begin()), in_.String()};
  if (named.kind != Named::Kind::kDevice) named.name = WithoutTorch(named.name);
  in_.Expect(")");
  return named;
}

std::string CallParser::ParseWord() {
  return in_.Peek() == '"' ? in_.String() : std::string(in_.Identifier());
}

std::optional<std::string> CallParser::TakeKeyword() {
  if (in_.Peek() != '"' && in_.PeekIdentifier().empty()) return std::nullopt;
  const Scanner before = in_;
  std::string word = ParseWord();
  if (!in_.Take("==") && in_.Take("=")) return word;
  in_ = before;
  return std::nullopt;
}

}  // namespace graphopt
