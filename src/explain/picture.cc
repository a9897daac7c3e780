#include "explain/picture.h"

#include <absl/container/flat_hash_map.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

namespace graphopt {
namespace {

// Graphviz lays out this many in a second or two. An edge costs it as much as the rows that it
// spans.
constexpr size_t kMaxBoxes = 400, kMaxSpan = 5000;
constexpr size_t kLabelLength = 60, kOpsShown = 4;

// A part of a quoted label, in which Graphviz would read backslashes and HTML's entities.
std::string Escape(std::string_view text) {
  const std::string start = fmt::format("{:.{}}", text, kLabelLength);
  std::string escaped;
  for (const char c : start) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    if (c == '&') escaped += "amp;";
  }
  return start.size() < text.size() ? escaped + "..." : escaped;
}

bool IsInput(const Item& item) {
  return item.kind == Item::Kind::kInput || item.kind == Item::Kind::kWeight;
}

// Calls at one depth are independent. An input sits just above its first user.
std::vector<uint32_t> FindDepths(const Listing& items) {
  std::vector<uint32_t> depths(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    for (const uint32_t operand : items[i].operands) {
      depths[i] =
          std::max(depths[i], depths[operand] + (items[i].kind == Item::Kind::kPick ? 0 : 1));
    }
  }
  for (size_t i = items.size(); i-- > 0;) {
    for (const uint32_t operand : items[i].operands) {
      if (IsInput(items[operand]) && depths[i] > 0) depths[operand] = depths[i] - 1;
    }
  }
  return depths;
}

struct Folding {
  std::vector<uint32_t> boxes;                    // For each item.
  std::vector<std::vector<const Item*>> members;  // For each box, without picks.
  std::set<std::pair<uint32_t, uint32_t>> edges;
  size_t span = 0;

  bool fits() const { return members.size() <= kMaxBoxes && span <= kMaxSpan; }
};

// With a `band` of zero, a box holds siblings. Otherwise it holds all calls of that many depths.
Folding Fold(const Listing& items, const std::vector<uint32_t>& depths, uint32_t band,
             bool folds_weights) {
  using Key = std::tuple<std::string_view, uint32_t, std::string_view, std::string_view>;
  absl::flat_hash_map<Key, uint32_t> numbers;
  Folding folding{std::vector<uint32_t>(items.size())};
  std::vector<uint32_t> first_users(items.size());
  for (size_t i = items.size(); i-- > 0;) {
    for (const uint32_t operand : items[i].operands)
      first_users[operand] = static_cast<uint32_t>(i);
  }
  const auto joins_user = [&](size_t i) {
    return folds_weights && IsInput(items[i]) && first_users[i] > i &&
           items[first_users[i]].kind != Item::Kind::kPick;
  };
  for (size_t i = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    if (item.kind == Item::Kind::kPick && !item.operands.empty()) {
      folding.boxes[i] = folding.boxes[item.operands.front()];
    } else if (!joins_user(i)) {
      const Key key = band == 0 ? Key{item.graph, depths[i], item.op, item.type}
                                : Key{item.graph, depths[i] / band, "", ""};
      const auto [entry, is_new] = numbers.try_emplace(key, folding.members.size());
      if (is_new) folding.members.emplace_back();
      folding.members[folding.boxes[i] = entry->second].push_back(&item);
    }
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (joins_user(i)) folding.boxes[i] = folding.boxes[first_users[i]];
    for (const uint32_t operand : items[i].operands) {
      const uint32_t from = folding.boxes[operand], to = folding.boxes[i];
      if (joins_user(operand) || from == to || !folding.edges.emplace(from, to).second) continue;
      folding.span +=
          1 + (std::max(depths[i], depths[operand]) - depths[operand]) / std::max(band, 1U);
    }
  }
  return folding;
}

std::string LabelOf(const std::vector<const Item*>& members) {
  const Item& first = *members.front();
  std::map<std::string_view, size_t> counts;
  for (const Item* item : members) ++counts[item->op];
  std::vector<std::string> lines;
  if (members.size() == 1) {
    lines.push_back(Escape(first.name) +
                    (first.is_call() && first.op != first.name ? " = " + Escape(first.op) : ""));
  } else {
    for (const auto& [op, count] : counts | std::views::take(kOpsShown))
      lines.push_back(fmt::format("{} × {}", count, Escape(op)));
    if (counts.size() > kOpsShown) lines.push_back(fmt::format("{} nodes in all", members.size()));
  }
  const auto has_its_type = [&](const Item* item) { return item->type == first.type; };
  if (!first.type.empty() && std::ranges::all_of(members, has_its_type))
    lines.push_back(Escape(first.type));
  return fmt::to_string(fmt::join(lines, "\\n"));
}

std::string_view StyleOf(const std::vector<const Item*>& members) {
  const Item& first = *members.front();
  if (first.kind == Item::Kind::kUnknownCall) return R"(fillcolor="#fde8d7")";
  if (!first.is_call()) return R"(fillcolor="#f1f3f5", color="#ced4da")";
  return members.size() > 1 ? R"(fillcolor="#dbe9fb", peripheries=2)" : R"(fillcolor="#ffffff")";
}

}  // namespace

Picture DrawDataflow(const Listing& items) {
  const std::vector<uint32_t> depths = FindDepths(items);
  Folding folding = Fold(items, depths, 0, /*folds_weights=*/false);
  for (uint32_t band = 0; !folding.fits() && band <= items.size(); band = std::max(1U, 2 * band)) {
    folding = Fold(items, depths, band, /*folds_weights=*/true);
  }
  std::string dot =
      "digraph graphopt {\n"
      "  graph [fontname=Helvetica, ranksep=0.3, nodesep=0.25, color=\"#ced4da\", nslimit=4, "
      "mclimit=0.5];\n"
      "  node [shape=box, style=\"rounded,filled\", fontname=Helvetica, fontsize=10, height=0.3, "
      "color=\"#5c7cfa\"];\n"
      "  edge [color=\"#868e96\", arrowsize=0.6];\n";
  std::string_view graph = "graph";
  for (size_t box = 0; box < folding.members.size(); ++box) {
    const std::vector<const Item*>& members = folding.members[box];
    if (members.front()->graph != graph) {
      if (graph != "graph") dot += "  }\n";
      graph = members.front()->graph;
      dot += fmt::format("  subgraph cluster{} {{\n  label=\"{}\";\n", box, Escape(graph));
    }
    dot += fmt::format("  box{0} [id=\"box{0}\", label=\"{1}\", {2}];\n", box, LabelOf(members),
                       StyleOf(members));
  }
  if (graph != "graph") dot += "  }\n";
  for (const auto& [from, to] : folding.edges) dot += fmt::format("  box{} -> box{};\n", from, to);
  return {dot + "}\n", std::move(folding.boxes)};
}

}  // namespace graphopt
