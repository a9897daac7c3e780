// Gives a graph's weights and inputs the tensors of a file, by name. What is bound is keyed by the
// names of the nodes. A tensor that is missing, left over or does not fit is Invalid.
#pragma once

#include "eval/sizes.h"
#include "formats/stored_tensor.h"
#include "ir/module.h"

namespace graphopt {

// A parameter, a buffer, or a tensor that the caller supplies to a `get_attr`.
bool IsWeight(const Graph& graph, NodeId id);
// Its name in a state_dict.
std::string KeyOf(const Node& weight);

enum class ExtraWeights : uint8_t { kFail, kAllowed };
StoredTensors BindWeights(const Module& module, const StoredTensors& file,
                          ExtraWeights extras = ExtraWeights::kFail);
// The reverse: what a file must hold. That is each tied weight once, and no default of the graph's.
StoredTensors KeyWeights(const Module& module, const StoredTensors& bound);
// Binds the packs whose members are bound.
void BindPacks(const Graph& graph, StoredTensors& bound);

// A training program's tangents may be among them.
StoredTensors BindInputs(const Module& module, const StoredTensors& file);

// Checks the tensors against their nodes' types, and gives `sizes` the symbols that they decide.
void FitSizes(const Module& module, const StoredTensors& bound, SizeBinding& sizes);

}  // namespace graphopt
