// The part of the text form that graphs and rules share: targets, argument lists and literals.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <optional>
#include <string>
#include <string_view>

#include "formats/scanner.h"
#include "ir/call.h"
#include "ir/error.h"

namespace graphopt {

// As in JSON, saying a thing twice is an error, since either might be the one that is meant.
class Once {
 public:
  explicit Once(std::string_view what) : what_(what) {}
  std::string_view operator()(std::string_view name) {
    if (!seen_.emplace(name).second) Fail("the {} '{}' is repeated", what_, name);
    return name;
  }

 private:
  std::string_view what_;
  absl::flat_hash_set<std::string> seen_;
};

class CallParser {
 protected:
  explicit CallParser(std::string_view text) : in_(text) {}
  virtual ~CallParser() = default;

  virtual Arg ParseArg() = 0;

  // `.method`, `"any text"`, a dotted name, or a bare one, which is ATen's.
  Syntax ParseTarget();
  // Adds what stands between parentheses.
  void ParseArguments(Syntax& syntax);
  Args ParseItems(std::string_view close);
  // `...`, None, a flag, a string or a number. It takes nothing only if a name comes next.
  std::optional<Arg> TakeLiteral();
  // What follows `device(`, `layout(` or `memory_format(`. Empty for another word.
  std::optional<Arg> ParseNamed(std::string_view word);

  template <class Item>
  void ParenthesizedList(const Item& item) {
    in_.Expect("(");
    in_.ListUntil(")", item);
  }

  Scanner in_;

 private:
  std::string ParseWord();
  std::optional<std::string> TakeKeyword();
};

}  // namespace graphopt
