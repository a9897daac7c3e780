// The op table's contents, one file for each family of ops. What families share is in common/.
#pragma once

#include "ops/op_table.h"

namespace graphopt {

void AddReshapeOps(OpTable& table);
void AddViewOps(OpTable& table);
void AddSplitOps(OpTable& table);
void AddConcatOps(OpTable& table);
void AddSubscriptOps(OpTable& table);
void AddIndexingOps(OpTable& table);
void AddEditOps(OpTable& table);
void AddConversionOps(OpTable& table);
void AddCreationOps(OpTable& table);
void AddSizeOps(OpTable& table);
void AddControlOps(OpTable& table);

void AddArithmeticOps(OpTable& table);
void AddMathOps(OpTable& table);
void AddComparisonOps(OpTable& table);
void AddActivationOps(OpTable& table);
void AddReductionOps(OpTable& table);
void AddSoftmaxOps(OpTable& table);
void AddMatmulOps(OpTable& table);
void AddLinearOps(OpTable& table);
void AddDropoutOps(OpTable& table);
void AddLayerNormOps(OpTable& table);
void AddEinsumOps(OpTable& table);
void AddBatchNormOps(OpTable& table);
void AddChannelOps(OpTable& table);
void AddBagOps(OpTable& table);
void AddForeachOps(OpTable& table);
void AddConvolutionOps(OpTable& table);
void AddPoolingOps(OpTable& table);
void AddAttentionOps(OpTable& table);
void AddEmbeddingOps(OpTable& table);
void AddRankingOps(OpTable& table);
void AddLossOps(OpTable& table);
void AddFp8Ops(OpTable& table);

void AddPaddingOps(OpTable& table);
void AddInterpolationOps(OpTable& table);
void AddAveragePoolingOps(OpTable& table);
void AddRecurrentOps(OpTable& table);
void AddMultiHeadAttentionOps(OpTable& table);
void AddScatterOps(OpTable& table);
void AddPatchOps(OpTable& table);
void AddGridSampleOps(OpTable& table);
void AddDistanceOps(OpTable& table);
void AddPatternOps(OpTable& table);
void AddStorageOps(OpTable& table);
void AddFormulaOps(OpTable& table);

inline void AddBuiltInOps(OpTable& table) {
  AddArithmeticOps(table);
  AddReshapeOps(table);
  AddViewOps(table);
  AddSplitOps(table);
  AddConcatOps(table);
  AddSubscriptOps(table);
  AddIndexingOps(table);
  AddEditOps(table);
  AddConversionOps(table);
  AddCreationOps(table);
  AddSizeOps(table);
  AddControlOps(table);

  AddMathOps(table);
  AddComparisonOps(table);
  AddActivationOps(table);
  AddReductionOps(table);
  AddSoftmaxOps(table);
  AddMatmulOps(table);
  AddLinearOps(table);
  AddDropoutOps(table);
  AddLayerNormOps(table);
  AddEinsumOps(table);
  AddBatchNormOps(table);
  AddChannelOps(table);
  AddBagOps(table);
  AddForeachOps(table);
  AddConvolutionOps(table);
  AddPoolingOps(table);
  AddAttentionOps(table);
  AddEmbeddingOps(table);
  AddRankingOps(table);
  AddLossOps(table);
  AddFp8Ops(table);

  AddPaddingOps(table);
  AddInterpolationOps(table);
  AddAveragePoolingOps(table);
  AddRecurrentOps(table);
  AddMultiHeadAttentionOps(table);
  AddScatterOps(table);
  AddPatchOps(table);
  AddGridSampleOps(table);
  AddDistanceOps(table);
  AddPatternOps(table);
  AddStorageOps(table);
  AddFormulaOps(table);
}

}  // namespace graphopt
