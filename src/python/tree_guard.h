#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

void DefineTreeGuard(nanobind::module_& module);

}  // namespace graphopt
