// The op table's contents, one file for each family of ops.
#pragma once

#include "ops/op_table.h"

namespace graphopt {

void AddReshapeOps(OpTable& table);
void AddViewOps(OpTable& table);
void AddSplitOps(OpTable& table);
void AddJoinOps(OpTable& table);
void AddSubscriptOps(OpTable& table);
void AddIndexingOps(OpTable& table);
void AddEditOps(OpTable& table);
void AddConversionOps(OpTable& table);
void AddCreationOps(OpTable& table);
void AddSizeOps(OpTable& table);
void AddControlOps(OpTable& table);
void AddArithmeticOps(OpTable& table);

inline void AddBuiltInOps(OpTable& table) {
  AddArithmeticOps(table);
  AddReshapeOps(table);
  AddViewOps(table);
  AddSplitOps(table);
  AddJoinOps(table);
  AddSubscriptOps(table);
  AddIndexingOps(table);
  AddEditOps(table);
  AddConversionOps(table);
  AddCreationOps(table);
  AddSizeOps(table);
  AddControlOps(table);
}

}  // namespace graphopt
