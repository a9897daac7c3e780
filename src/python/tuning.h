// The extension's part for configuration, targets and tuning tables. _core.pyi has the signatures.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>

#include "backends/tuning/policy.h"

namespace graphopt {

std::map<std::string, std::string> SpellPolicies(const Decisions& decisions);
void DefineTuning(nanobind::module_& module);

}  // namespace graphopt
