// A file's view of a graph, which the JSON and text forms share: nodes refer to each other by name,
// and `getitem` picks results.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cmath>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

inline constexpr int64_t kFormatVersion = 1;
inline constexpr std::string_view kGetItem = "operator.getitem";
inline constexpr std::array<std::string_view, 3> kNamedKindNames = {"device", "layout",
                                                                    "memory_format"};
inline constexpr std::array<std::string_view, 5> kCompoundKindNames = {"list", "tuple", "slice",
                                                                       "dict", "complex"};

inline std::string_view NonFiniteName(double value) {
  if (std::isnan(value)) return "nan";
  return value > 0 ? "inf" : "-inf";
}

// A type, and which of its optional parts were written down.
struct StatedType {
  const Type* type;
  bool has_strides = false, has_device = false, has_requires_grad = false;
};

struct NodeRecord {
  Label label;
  const Syntax* syntax = nullptr;
  absl::InlinedVector<std::string_view, 2> operands;  // What each Ref names.
  Mode mode;
  absl::InlinedVector<StatedType, 1> types;  // Empty if none is stated.
  bool is_tuple = false;
  const Node* node = nullptr;  // What ForEachRecord made it from, unless it picks a result.

  // Numbers the next operand. `name` must outlive the record.
  Ref Mention(std::string_view name) {
    operands.push_back(name);
    return {static_cast<uint32_t>(operands.size() - 1)};
  }
  // Appends each place where one of `names` is an operand.
  void FindOperands(absl::Span<const std::string_view> names,
                    absl::InlinedVector<uint32_t, 2>& places) const;
  // The reverse: each name once.
  std::vector<std::string_view> OperandNames(absl::Span<const uint32_t> places) const;
};

struct GraphRecord {
  std::string name;  // Of a subgraph.
  std::deque<NodeRecord> nodes;
  std::vector<GraphRecord> subgraphs;
  bool is_traced = false;  // See `Author`.
};

struct ModuleRecord {
  GraphRecord graph;
  std::optional<GraphRecord> backward;
  std::vector<std::pair<std::string, std::string>> saved;  // Forward and backward names.
  std::vector<std::optional<std::string>> tangents;
};

// Checks what every reader must check.
void CheckVersion(int64_t version);
void CheckSymbol(const Symbol& symbol);
void CheckTensorType(const Type& type);
void CheckCompound(const Compound& compound);

// Gives `module` the recorded graphs: resolves names, binds ops, infers types and verifies.
void Link(const ModuleRecord& record, const OpTable& ops, Module& module);

// The reverse, a node at a time. Every node must have a name.
void ForEachRecord(const Graph& graph, const std::function<void(const NodeRecord&)>& visit);

}  // namespace graphopt
