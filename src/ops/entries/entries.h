// The op table's contents, one file for each family of ops.
#pragma once

#include "ops/op_table.h"

namespace graphopt {

void AddStructuralOps(OpTable& table);
void AddArithmeticOps(OpTable& table);

inline void AddBuiltInOps(OpTable& table) {
  AddArithmeticOps(table);
  AddStructuralOps(table);
}

}  // namespace graphopt
