#include "eval/inputs.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "analysis/storage.h"
#include "eval/stored_values.h"

namespace graphopt {
namespace {

// Enough to tell rows apart, and too small for sums of products to overflow.
constexpr double kIntegerLimit = 8;
// A training program's weights start as small as nn.Linear's. With larger ones, attention's logits
// turn FP8's 3% into errors of 20% in a two-layer BERT's gradients.
constexpr double kTrainingAttenuation = 3;

Elements DrawFloats(int64_t count, const Demand& demand, Rng& rng) {
  if (demand.positive) return rng.Uniform(count, 0.5, 1.5);
  const double limit = std::numbers::sqrt3 / std::sqrt(std::max(demand.attenuation, 1.0));
  return rng.Uniform(count, -limit, limit);
}

Elements DrawIntegers(int64_t count, DType dtype, const Demand& demand, Rng& rng) {
  double low = dtype >= DType::kInt8 ? -kIntegerLimit : 0, high = kIntegerLimit;
  if (dtype == DType::kBool) high = 2;
  if (demand.positive) low = 1;
  if (demand.index_limit > 0) {
    high = std::min(high, demand.index_limit);
    low = std::clamp(low, 0.0, high - 1);
  }
  Elements draws = rng.Uniform(count, low, high);
  for (double& draw : draws) draw = std::floor(draw);
  return draws;
}

Value Draw(const Type& type, const Demand& demand, Rng& rng) {
  switch (type.kind) {
    case Type::Kind::kUnknown:
      GiveUp("its type is unknown");
    case Type::Kind::kNone:
      return Value::Of({});
    case Type::Kind::kInt:
      return Value::Of(type.value.value_or(1));
    case Type::Kind::kFloat:
      return Value::Of(rng.Uniform(1, 0.25, 0.75).front());  // It might be a probability.
    case Type::Kind::kBool:
      return Value::Of(rng.Uniform(1).front() < 0.5);
    case Type::Kind::kTensor:
      break;
  }
  Value value = Value::Zeros(type);
  const int64_t count = CountElements(value.tensor.shape);
  value.tensor.Write(IsFloat(type.dtype) ? DrawFloats(count, demand, rng)
                                         : DrawIntegers(count, type.dtype, demand, rng));
  return value;
}

// A file does not say where the members of an alias group overlap, so they all start together.
void Share(Tensor& tensor, std::shared_ptr<Elements>& storage) {
  if (storage == nullptr) storage = tensor.storage;
  if (storage->size() < tensor.storage->size()) *storage = *tensor.storage;
  tensor.storage = storage;
}

template <class Make>
Value OrGap(const Module& module, const Node& node, const Make& make) {
  try {
    if (node.returns_tuple) GiveUp("it is a tuple");
    return make();
  } catch (const Error& error) {
    return Value::Unknown(
        fmt::format("{} gets no data: {}", DescribeNode(module, node.label), error.what()));
  }
}

Value ReadInput(const Module& module, NodeId id, const StoredTensor& tensor,
                const SizeBinding& sizes) {
  const Graph& graph = module.graph;
  return OrGap(module, graph[id],
               [&] { return ToValue(tensor, sizes.Resolve(graph.type(graph.result(id)))); });
}

Inputs MakeSharedInputs(const Module& module, const RealInputs& real, const SizeBinding& sizes,
                        uint64_t seed) {
  const Graph& graph = module.graph;
  SideTable<ValueId, Demand> demands = FindDemands(graph);
  Rng rng(seed, Rng::Purpose::kInputs);
  // The evaluator stores numbers, not bytes, so only tensors of one dtype can overlap.
  std::map<std::pair<std::string, DType>, std::shared_ptr<Elements>> groups;
  std::optional<Storage> storage;
  Inputs inputs;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].kind() > NodeKind::kGetAttr || graph[id].syntax->value) continue;
    if (!real.is_shared(graph[id])) continue;
    const Syntax& syntax = *graph[id].syntax;
    Demand demand = demands[graph.result(id)];
    if (module.backward && demand.attenuation > 1) demand.attenuation *= kTrainingAttenuation;
    const auto given = real.tensors.find(IdentityOf(graph[id]));
    const bool is_given = given != real.tensors.end();
    Value value = is_given ? ReadInput(module, id, given->second, sizes)
                           : MakeInput(module, graph, id, demand, sizes, rng);
    if (!syntax.alias_group.empty() && value.type.is_tensor()) {
      if (is_given && !storage) storage.emplace(graph, /*is_subgraph=*/false);
      // Real data are kept as they are, unless a write could show that they overlap.
      if (!is_given || storage->IsWritten(graph.result(id)))
        Share(value.tensor, groups[{syntax.alias_group, value.type.dtype}]);
    }
    if (syntax.kind == NodeKind::kPlaceholder) {
      inputs.placeholders.push_back(std::move(value));
    } else {
      inputs.attributes.emplace(syntax.target, std::move(value));
    }
  }
  return inputs;
}

}  // namespace

std::string IdentityOf(const Node& input) {
  const std::vector<std::string>& members = input.syntax->members;
  return members.empty() ? std::string(input.label.name) : fmt::to_string(fmt::join(members, " "));
}

Value MakeInput(const Module& module, const Graph& graph, NodeId id, const Demand& demand,
                const SizeBinding& sizes, Rng& rng) {
  return OrGap(module, graph[id],
               [&] { return Draw(sizes.Resolve(graph.type(graph.result(id))), demand, rng); });
}

Inputs MakeInputs(const Module& reference, const Module& module, const RealInputs& real,
                  const SizeBinding& sizes, uint64_t seed) {
  Inputs inputs = MakeSharedInputs(reference, real, sizes, seed);
  std::vector<Value> shared = std::exchange(inputs.placeholders, {});
  for (auto next = shared.begin(); const NodeId id : Placeholders(module.graph)) {
    const Node& node = module.graph[id];
    inputs.placeholders.push_back(
        real.is_shared(node) ? std::move(*next++)
                             : ReadInput(module, id, real.tensors.at(IdentityOf(node)), sizes));
  }
  return inputs;
}

}  // namespace graphopt
