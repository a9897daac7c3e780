#include "backends/tuning/matmuls.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

int64_t Example(const Size& size) { return static_cast<int64_t>(size.Estimate()); }

std::string KeyOf(const Type& type) {
  const auto list = [](const Shape& sizes) {
    return fmt::format("[{}]", fmt::join(sizes | std::views::transform(Example), ", "));
  };
  return fmt::format("(torch.{}, {}, {})", Name(type.dtype), list(type.shape), list(type.strides));
}

// As Inductor expands a bias for its templates.
Type Expanded(Type bias, const Shape& shape) {
  if (bias.shape == shape) return bias;
  for (int axis = 0; axis < bias.rank(); ++axis) {
    if (bias.shape[axis] == 1) bias.strides[axis] = 0;
  }
  bias.strides.insert(bias.strides.begin(), shape.size() - bias.shape.size(), 0);
  bias.shape = shape;
  return bias;
}

// As Python prints it.
std::string SpellScalar(const Arg& scalar) {
  if (const Float* number = scalar.get_if<Float>()) return nlohmann::json(number->value).dump();
  return scalar.is<Size>() ? scalar.get<Size>().ToString() : "?";
}

std::optional<MatmulOp> OpOf(const Graph& graph, NodeId id) {
  if (!graph[id].is_call()) return std::nullopt;
  const std::string_view name = OpName(graph, id), target = TargetOf(graph[id]);
  if (target.ends_with("._scaled_mm") || target.ends_with("._scaled_mm.default"))
    return MatmulOp::kScaledMm;
  const auto* found = std::ranges::find(kMatmulOpNames, name);
  if (found == kMatmulOpNames.end()) return std::nullopt;
  return MatmulOp(found - kMatmulOpNames.begin());
}

// The two operands, their scales and any bias, wherever keywords have put them.
std::vector<Type> ScaledOperands(const Graph& graph, NodeId id) {
  constexpr std::array kNames = {"self", "mat2", "scale_a", "scale_b", "bias"};
  const Node& node = graph[id];
  const Args& args = node.call != nullptr ? node.call->args : node.syntax->args;
  std::vector<Type> operands;
  for (size_t i = 0; i < kNames.size(); ++i) {
    const Arg* arg = i < args.size() ? &args[i] : nullptr;
    if (arg == nullptr && node.syntax != nullptr) {
      const auto found =
          std::ranges::find(node.syntax->kwargs, kNames[i], &Keywords::value_type::first);
      if (found != node.syntax->kwargs.end()) arg = &found->second;
    }
    if (arg == nullptr || !arg->is<Ref>()) break;
    operands.push_back(graph.type(graph.operand(id, arg->get<Ref>().index)));
  }
  return operands;
}

std::optional<MatmulCall> Describe(const Graph& graph, NodeId id) {
  const std::optional<MatmulOp> op = OpOf(graph, id);
  if (!op) return std::nullopt;
  const bool adds = op == MatmulOp::kAddmm, is_scaled = op == MatmulOp::kScaledMm;
  std::vector<Type> operands;
  if (is_scaled) {
    operands = ScaledOperands(graph, id);
  } else {
    for (const ValueId operand : graph.operands(id)) operands.push_back(graph.type(operand));
  }
  if (operands.size() < (is_scaled ? 4
                         : adds    ? 3
                                   : 2) ||
      !std::ranges::all_of(operands, &Type::is_tensor)) {
    return std::nullopt;
  }
  const Type &left = operands[adds ? 1 : 0], &right = operands[adds ? 2 : 1];
  const int rank = op == MatmulOp::kBmm ? 3 : 2;
  if (left.rank() != rank || right.rank() != rank || (adds && operands[0].rank() > rank))
    return std::nullopt;
  const Size &m = left.shape[rank - 2], &n = right.shape.back(), &k = left.shape.back();
  const Matmul matmul{*op,
                      left.dtype,
                      rank == 3 ? Example(left.shape[0]) : 0,
                      Example(m),
                      Example(n),
                      Example(k),
                      is_scaled && operands[2].dtype == DType::kFloat8E8M0Fnu};
  if (!matmul.is_complete()) return std::nullopt;

  std::string scalars;
  if (adds) {
    operands[0] = Expanded(operands[0], {m, n});
    const NodeCall call(graph, id);
    scalars =
        fmt::format("+alpha={}&beta={}", SpellScalar(call["alpha"]), SpellScalar(call["beta"]));
  }
  std::vector<std::string> inputs;
  std::ranges::transform(operands, std::back_inserter(inputs), KeyOf);
  return MatmulCall{matmul,
                    fmt::format("({}){}+{}", fmt::join(inputs, ", "), scalars,
                                kMatmulOpNames[static_cast<size_t>(*op)]),
                    k.is_constant()};
}

}  // namespace

std::vector<MatmulCall> FindMatmuls(const Module& module) {
  std::vector<MatmulCall> calls;
  std::map<std::string, size_t> places;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      const std::optional<MatmulCall> call = Describe(*graph, id);
      if (!call) continue;
      const auto [place, is_new] = places.emplace(call->lookup_key, calls.size());
      if (is_new) calls.push_back(*call);
      calls[place->second].has_static_k &= call->has_static_k;
    }
  }
  return calls;
}

std::string WriteLookupEntries(const MatmulCall& call, const std::vector<Tiles>& settings) {
  nlohmann::ordered_json entries = nlohmann::ordered_json::array();
  for (const Tiles& tiles : settings) {
    nlohmann::ordered_json entry = {{"template_id", tiles.template_id}};
    for (const auto& [name, parameter] : kTileParameters)
      entry[std::string(name)] = tiles.*parameter;
    // The kernel then reads without a mask, which is wrong if k can ever be another size. Left
    // out, it would be taken from a setting with another BLOCK_K.
    entry["EVEN_K"] = call.has_static_k && call.matmul.k % tiles.block_k == 0;
    entries.push_back(std::move(entry));
  }
  return entries.dump();
}

}  // namespace graphopt
