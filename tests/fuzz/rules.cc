// A file of rules is refused or checked, and means the same with a byte order mark and CRLF.
#include <absl/strings/str_replace.h>

#include <stdexcept>

#include "rules/load.h"
#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

std::string Verdicts(std::string text) {
  std::string verdicts;
  for (const rules::CheckedRule& each :
       rules::CheckRules({{"", std::move(text)}}, OpTable::BuiltIn()))
    verdicts += fmt::format("{} {} {}\n", each.rule.name, each.is_usable(), each.verdict.trials);
  return verdicts;
}

}  // namespace

bool FuzzRules(std::string_view input) {
  std::string expected;
  try {
    expected = Verdicts(std::string(input));
  } catch (const Error&) {
    return false;
  }
  const std::string mark = input.starts_with("\xEF\xBB\xBF") ? "" : "\xEF\xBB\xBF";
  const std::string found =
      Verdicts(mark + absl::StrReplaceAll(std::string(input), {{"\n", "\r\n"}}));
  if (found != expected) throw std::logic_error(fmt::format("{}\nbecomes\n{}", expected, found));
  return true;
}

}  // namespace graphopt
