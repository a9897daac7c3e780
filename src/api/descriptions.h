// Between a module and the plain data that a host reads and writes.
#pragma once

#include "graphopt/description.h"
#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

// Throws Invalid, as reading a file does.
Module BuildModule(const ProgramDescription& description, const OpTable& ops);
ProgramDescription DescribeModule(const Module& module);

}  // namespace graphopt
