// The check that `optimize_module` makes on every call. In Python it would take ten times as long.
#pragma once

#include <nanobind/nanobind.h>

namespace graphopt {

// Each tuple is flat, and _core.pyi says what it holds.
bool AreUnchanged(const nanobind::tuple& items, const nanobind::tuple& attributes,
                  const nanobind::tuple& lengths, nanobind::handle missing);

}  // namespace graphopt
