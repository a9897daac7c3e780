#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

// Reading and writing a graph's weights and inputs.
void DefineTensorFiles(nanobind::module_& module);

}  // namespace graphopt
