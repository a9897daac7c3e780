#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

void DefineRules(nanobind::module_& module);

}  // namespace graphopt
