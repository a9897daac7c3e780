// The extension's part for FP8 casts. Tensors cross as addresses; _core.pyi has the signatures.
#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

void DefineCasts(nanobind::module_& module);

}  // namespace graphopt
