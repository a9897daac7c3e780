#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

// The op table as plain Python values: each op's schema and spellings, and which rules it has.
nanobind::dict OpSchemas();

}  // namespace graphopt
