// The kinds of call that the analyses of rounding tell apart.
#pragma once

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {

inline bool IsOneOf(const Graph& graph, NodeId id, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, OpName(graph, id)) > 0;
}

inline bool HasParameter(const Graph& graph, NodeId id, std::string_view name) {
  return graph[id].call != nullptr && graph[id].call->op->schema.Find(name) >= 0;
}

inline bool IsSum(const Graph& graph, NodeId id) {
  return (Is(graph, id, Trait::kSum) || Is(graph, id, Trait::kMean)) &&
         HasParameter(graph, id, "dim");
}

// Any fused kernel, forward or backward.
inline bool IsAttention(const Graph& graph, NodeId id) {
  return HasParameter(graph, id, "query") && HasParameter(graph, id, "key");
}

inline bool IsRowNormBackward(const Graph& graph, NodeId id) {
  return HasParameter(graph, id, "normalized_shape") && HasParameter(graph, id, "grad_out");
}

// As a ReLU's backward does.
inline bool AsksOnlyIfPositive(const Graph& graph, const Use& use) {
  const std::string_view name = OpName(graph, use.user);
  if (name != "threshold_backward" && name != "le.Scalar") return false;
  const NodeCall call(graph, use.user);
  const Arg& bound = call.args().back();
  return call["self"] == Arg(Ref{use.operand}) && (bound == Arg(0) || bound == Arg(0.0));
}

// A view, a copy, a cast or a concat.
inline bool OnlyMoves(const Graph& graph, NodeId id) {
  return graph[id].call != nullptr &&
         (ViewedOperand(graph, id) || Is(graph, id, Trait::kCopy) || Is(graph, id, Trait::kCast) ||
          Is(graph, id, Trait::kConcat));
}

inline bool IsLinear(const Graph& graph, NodeId id) {
  return OnlyMoves(graph, id) || IsLoweredMatmul(graph, id) || IsRowNormBackward(graph, id) ||
         (OpName(graph, id) == "pow.Tensor_Scalar" &&
          NodeCall(graph, id)["exponent"] == Arg(1.0)) ||
         IsOneOf(graph, id,
                 {"mul.Tensor", "mul.Scalar", "add.Tensor", "sub.Tensor", "div.Tensor",
                  "div.Scalar", "neg", "addcmul", "prims.fma"});
}

// Each element of a result comes from one element of each operand.
inline bool KeepsElementsApart(const Graph& graph, NodeId id) {
  return OnlyMoves(graph, id) || OpName(graph, id) == "native_dropout_backward" ||
         Is(graph, id, Trait::kPointwise);
}

}  // namespace graphopt
