// Shorthands for the many ways in which PyTorch offers one computation.
#pragma once

#include <string_view>

#include "ops/op_table.h"

namespace graphopt {

// Adds an op with all the rules of the complete entry `model`, which must suit its parameters.
Op& AddLike(OpTable& table, const Op& model, std::string_view schema);

// Lets `op` go by another name, as a function, a method and an ATen overload: `clip` is `clamp`.
Op& Alias(Op& op, std::string_view name);

// An expansion that hands the arguments, in order, to the op named `target`.
Expansion ForwardTo(const char* target);

// For an expansion whose ops would not repeat the cast that autocast applies to an operand.
Arg CastAsAutocast(Builder& builder, const Invocation& call, std::string_view name);

}  // namespace graphopt
