#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

void DefineRegions(nanobind::module_& module);

}  // namespace graphopt
