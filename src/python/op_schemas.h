#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

// The op table's schemas as plain Python values, so that tests can hold them to PyTorch's.
nanobind::dict OpSchemas();

}  // namespace graphopt
