#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

// The op table as plain Python values: each op's schema and spellings, and which rules it has.
nanobind::dict OpSchemas();

// The names of the calls in a graph, or in its backward, that fit no entry of the op table.
std::vector<std::string> UnknownCalls(std::string_view json_text);

}  // namespace graphopt
