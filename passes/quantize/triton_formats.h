// The FP8 formats that Inductor's generated code can hold on a GPU.
#pragma once

#include <optional>
#include <string>

#include "pass/pass.h"

namespace graphopt {

// Why Triton cannot compile casts to `format` for this run, if it is to compile them and cannot.
std::optional<std::string> LackedByTriton(PassContext& context, DType format);

}  // namespace graphopt
