// Matches a call's arguments to an op's parameters, as PyTorch's argument parser does.
#pragma once

#include <optional>
#include <string>

#include "ops/op.h"

namespace graphopt {

struct Binding {
  std::optional<Args> args;  // One for each of the op's parameters, if they match.
  std::string mismatch;      // Otherwise, why not.
  bool is_wrong = false;     // False if an operand's type is merely unknown, or unusual.
};

// An integer literal, also when a JSON writer has made it `8.0`.
std::optional<int64_t> AsWholeNumber(const Arg& arg);

// With `takes_tensors`, a first operand of unknown type is taken for a tensor.
Binding BindArguments(const Op& op, const Spelling& spelling, const Syntax& syntax,
                      const Scope& operands, bool takes_tensors);

}  // namespace graphopt
