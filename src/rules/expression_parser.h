// A rule's arguments are the text form's, and may also be expressions as Python writes them. Each
// call in one becomes a step.
#pragma once

#include <map>
#include <string>

#include "formats/call_parser.h"
#include "rules/rule.h"

namespace graphopt::rules {

class ExpressionParser : protected CallParser {
 protected:
  using CallParser::CallParser;

  Arg ParseArg() override;
  // A call without Refs is folded at once, and one that the block has already is reused.
  Arg AddCall(size_t offset, Syntax syntax);
  Arg AddStep(Step step);
  std::string TextFrom(size_t offset);

  Rule rule_;
  StepId block_begin_ = 0;
  std::map<std::string, Arg, std::less<>> names_;
  std::map<std::string, Arg, std::less<>> hidden_names_;  // The pattern's, in the replacement.

 private:
  Arg ParseInfix(size_t level);
  std::string_view TakeOperator(size_t level);
  Arg ParseUnary();
  Arg ParsePostfix();
  Arg ParsePrimary();
  Arg ParseNameOrCall();
  Arg ParseConstant();
  Arg ParseSubscript();
  Arg ParseList(size_t offset);
  bool SkipToFor();
  void ParseLoop();
  Arg ListOf(size_t offset, const Arg& item);

  bool is_in_comprehension_ = false;
};

}  // namespace graphopt::rules
