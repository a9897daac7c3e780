#include "formats/record.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/hash/hash.h>

#include <charconv>

#include "formats/scanner.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

// Strides, once written, are believed. The flag is written where leaving it out would infer it.
StatedType State(const Type& type, bool is_inferred, bool operands_require_grad) {
  return {.type = &type,
          .has_strides = is_inferred || type.strides != ContiguousStrides(type.shape),
          .has_device = type.device != "cpu",
          .has_requires_grad = type.requires_grad || operands_require_grad};
}

// As in PyTorch, an index has no sign and no leading zero.
bool IsDevice(std::string_view device) {
  const size_t colon = device.find(':');
  if (!IsIdentifier(device.substr(0, colon))) return false;
  if (colon == std::string_view::npos) return true;
  uint32_t index = 0;
  std::from_chars(device.data() + colon + 1, device.data() + device.size(), index);
  return device.substr(colon + 1) == std::to_string(index);
}

}  // namespace

void NodeRecord::FindOperands(absl::Span<const std::string_view> names,
                              absl::InlinedVector<uint32_t, 2>& places) const {
  if (names.empty()) return;
  absl::flat_hash_map<std::string_view, absl::InlinedVector<uint32_t, 2>> by_name;
  for (uint32_t i = 0; i < operands.size(); ++i) by_name[operands[i]].push_back(i);
  for (const std::string_view name : names) {
    const auto found = by_name.find(name);
    if (found == by_name.end()) Fail("its effects name '{}', which is not an operand", name);
    std::ranges::copy(std::exchange(found->second, {}), std::back_inserter(places));
  }
}

std::vector<std::string_view> NodeRecord::OperandNames(absl::Span<const uint32_t> places) const {
  std::vector<std::string_view> names;
  absl::flat_hash_set<std::string_view> seen;
  for (const uint32_t place : places) {
    if (seen.insert(operands[place]).second) names.push_back(operands[place]);
  }
  return names;
}

void CheckVersion(int64_t version) {
  if (version > kFormatVersion) {
    Fail("the file has version {}, but this graphopt reads up to version {}; upgrade it", version,
         kFormatVersion);
  }
  if (version < 1) Fail("there is no version {}", version);
}

void CheckSymbol(const Symbol& symbol) {
  if (!IsIdentifier(symbol.name)) Fail("the symbol '{}' is not an identifier", symbol.name);
  const int64_t example = symbol.example.value_or(symbol.min);
  if (example < symbol.min || example > symbol.max.value_or(example)) {
    Fail("the symbol '{}' must have min <= example <= max", symbol.name);
  }
}

void CheckTensorType(const Type& type) {
  if (type.rank() > kMaxRank) Fail("the rank {} is over the limit of {}", type.rank(), kMaxRank);
  if (type.strides.size() != type.shape.size()) {
    Fail("the shape {} and the strides {} differ in length", ToString(type.shape),
         ToString(type.strides));
  }
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (SurelyLessEqual(type.shape[axis], -1))
      Fail("the shape {} is negative", ToString(type.shape));
    if (SurelyLessEqual(type.strides[axis], -1)) {
      Fail("the strides {} are negative", ToString(type.strides));
    }
  }
  if (type.requires_grad && CategoryOf(type.dtype) < Category::kFloat) {
    Fail("a tensor of {} cannot require a gradient", Name(type.dtype));
  }
  if (!IsDevice(type.device))
    Fail("'{}' is no device; write one as 'cpu' or 'cuda:0'", type.device);
  type.numel();  // Throws if it overflows.
}

void CheckCompound(const Compound& compound) {
  const auto& [kind, items] = compound;
  const size_t count = kind == Compound::Kind::kSlice     ? 3
                       : kind == Compound::Kind::kComplex ? 2
                                                          : items.size();
  if (items.size() != count)
    Fail("a {} has {} parts, not {}", kCompoundKindNames[static_cast<size_t>(kind)], count,
         items.size());
  if (kind != Compound::Kind::kDict) return;
  if (items.size() % 2 != 0) Fail("a dict has a key without a value");
  absl::flat_hash_set<Arg> keys;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (!items[i].is<std::string>() || !keys.insert(items[i]).second)
      Fail("the keys of a dict must be distinct strings");
  }
}

void ForEachRecord(const Graph& graph, const std::function<void(const NodeRecord&)>& visit) {
  // Remembers recent spellings, since calls mostly repeat.
  std::vector<std::pair<const Call*, Syntax>> spellings(256);
  const auto spell = [&](const Call* call) {
    auto& [spelled, syntax] = spellings[absl::HashOf(call) % spellings.size()];
    if (std::exchange(spelled, call) != call) syntax = Spell(*call);
    return &syntax;
  };
  Syntax pick{.target = std::string(kGetItem), .args = {Ref{0}, 0}};

  for (const NodeId id : graph.nodes()) {
    const Node& node = graph[id];
    NodeRecord record{.label = node.label,
                      .syntax = node.syntax != nullptr ? node.syntax : spell(node.call),
                      .mode = node.mode,
                      .is_tuple = node.returns_tuple,
                      .node = &node};
    bool operands_require_grad = false, leaves_cpu = false;
    for (const ValueId operand : graph.operands(id)) {
      record.operands.push_back(graph.label(operand).name);
      operands_require_grad |= graph.type(operand).requires_grad;
      leaves_cpu |= graph.type(operand).device != "cpu";
    }
    for (const ValueId result : graph.results(id)) {
      record.types.push_back(State(graph.type(result), node.is_call(), operands_require_grad));
      record.types.back().has_device |= leaves_cpu;
    }
    visit(record);
    if (!node.returns_tuple) continue;
    for (const ValueId result : graph.results(id)) {
      if (graph.label(result).name.empty()) continue;
      pick.args[1] = graph.result_index(result);
      visit({.label = graph.label(result),
             .syntax = &pick,
             .operands = {node.label.name},
             .mode = node.mode,
             .types = {record.types[graph.result_index(result)]}});
    }
  }
}

}  // namespace graphopt
