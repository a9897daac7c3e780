// The graph file format: docs/format.md.
#pragma once

#include <string>
#include <string_view>

#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

// Throws Invalid, naming the place and the cause.
Module ReadJson(std::string_view text, const OpTable& ops);
std::string WriteJson(const Module& module);

}  // namespace graphopt
