// The check that `optimize_module` makes on every call. In Python it would take thirty times as
// long. _core.pyi has the signatures.
#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

void DefineUnchanged(nanobind::module_& module);

}  // namespace graphopt
