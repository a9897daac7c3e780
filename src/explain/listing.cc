#include "explain/listing.h"

#include <absl/container/flat_hash_map.h>

#include "analysis/node_call.h"
#include "formats/text.h"

namespace graphopt {
namespace {

Item::Kind KindOf(const NodeRecord& record) {
  if (record.node == nullptr) return Item::Kind::kPick;
  if (record.node->is_call())
    return record.node->call != nullptr ? Item::Kind::kCall : Item::Kind::kUnknownCall;
  if (record.syntax->kind == NodeKind::kOutput) return Item::Kind::kOutput;
  const bool is_input =
      record.syntax->kind == NodeKind::kPlaceholder && record.syntax->role == Role::kInput;
  return is_input ? Item::Kind::kInput : Item::Kind::kWeight;
}

std::string_view OpOf(const NodeRecord& record, Item::Kind kind) {
  if (kind == Item::Kind::kCall) return record.node->call->op->name;
  if (kind == Item::Kind::kUnknownCall) return record.syntax->target;
  return kind == Item::Kind::kPick ? "getitem" : Item::kKindNames[static_cast<size_t>(kind)];
}

void SetCost(const Cost& cost, const Target& target, Item& item) {
  item.seconds = cost.seconds;
  if (cost.work_seconds < cost.seconds / 2) return;
  const bool mostly_moves = MovingSeconds(cost.bytes, target) >= cost.work_seconds / 2;
  item.bound = mostly_moves ? Item::Bound::kMemory : Item::Bound::kArithmetic;
}

void Append(const Module& module, const Graph& graph, const std::string& title,
            const Backend* pricer, Listing& items) {
  NodeId id;
  absl::flat_hash_map<std::string_view, uint32_t> indices;
  ForEachRecord(graph, [&](const NodeRecord& record) {
    Item item{.graph = title, .name = std::string(record.label.name), .kind = KindOf(record)};
    item.op = OpOf(record, item.kind);
    if (!record.types.empty()) item.type = ToString(*record.types.front().type);
    if (record.types.size() > 1) item.type += ", ...";
    item.text = PrintNode(module, record);
    for (const std::string_view operand : record.operands)
      item.operands.push_back(indices.at(operand));
    item.origin = record.label.origin;
    item.location = record.label.location;
    if (item.kind == Item::Kind::kWeight && record.syntax->target != item.name)
      item.target = record.syntax->target;
    if (record.node != nullptr) id = id ? graph.next(id) : graph.first();
    if (pricer != nullptr && item.is_call())
      SetCost(pricer->Price(graph, id), pricer->target, item);
    indices[record.label.name] = static_cast<uint32_t>(items.size());
    items.push_back(std::move(item));
  });
  for (const auto& [name, subgraph] : graph.subgraphs)
    Append(module, subgraph, title + "/" + name, pricer, items);
}

void BorrowLocations(const Module& module, Listing& items) {
  const auto has_line = [&](const Item& item) {
    return item.location && !module.locations[item.location.index].file.empty();
  };
  const auto lend = [&](const Item& lender, Item& borrower) {
    borrower.location = lender.location;
    borrower.borrows_location = true;
  };
  for (const Item& user : std::views::reverse(items)) {
    for (const uint32_t index : user.operands) {
      Item& operand = items[index];
      if (has_line(user) && (!has_line(operand) || operand.borrows_location)) lend(user, operand);
    }
  }
  for (Item& user : items) {
    for (const uint32_t index : user.operands) {
      if (!has_line(user) && has_line(items[index])) lend(items[index], user);
    }
  }
}

}  // namespace

Listing ListNodes(const Module& module, const Backend* pricer) {
  Listing items;
  Append(module, module.graph, module.backward ? "forward" : "graph", pricer, items);
  if (module.backward) Append(module, module.backward->graph, "backward", pricer, items);
  BorrowLocations(module, items);
  return items;
}

}  // namespace graphopt
