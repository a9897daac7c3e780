// The host's own IR: a statement on each line of a source file.
#pragma once

#include <graphopt/description.h>

#include <string>
#include <vector>

struct Statement {
  int line = 0;
  std::string text;
  std::string name, op;               // The op may be "input" or "return".
  std::vector<std::string> operands;  // For an input, its sizes.
};

graphopt::ProgramDescription Convert(const std::string& file, const std::vector<Statement>& source);
