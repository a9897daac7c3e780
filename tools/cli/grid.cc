#include "tools/cli/grid.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "formats/json.h"
#include "formats/yaml.h"

namespace graphopt::cli {
namespace {

constexpr size_t kMaxPoints = 1'000'000;

}  // namespace

std::map<std::string, Symbol> SymbolsOf(const Graph& graph) {
  std::map<std::string, Symbol> symbols;
  const auto note = [&](const Symbol& symbol) {
    symbols.emplace(symbol.name, symbol);
    return true;
  };
  for (const NodeId id : graph.nodes()) {
    if (graph[id].kind() != NodeKind::kPlaceholder) continue;
    const Type& type = graph.type(graph.result(id));
    for (const Size& size : type.shape) size.DependsOnlyOn(note);
    if (type.value) type.value->DependsOnlyOn(note);
  }
  return symbols;
}

std::vector<Point> ParseGrid(const std::vector<std::string>& axes) {
  std::vector<Point> points(1);
  for (const std::string& axis : axes) {
    const size_t equals = axis.find('=');
    if (equals == std::string::npos) Fail("--grid takes SYMBOL=A,B, not '{}'", axis);
    const std::string symbol = axis.substr(0, equals);
    if (points.front().contains(symbol)) Fail("--grid gives '{}' twice", symbol);
    const std::vector<std::string> sizes = absl::StrSplit(axis.substr(equals + 1), ',');
    if (points.size() * sizes.size() > kMaxPoints) Fail("--grid has over {} points", kMaxPoints);
    std::vector<Point> more;
    for (const Point& point : points) {
      for (const std::string& size : sizes) {
        more.emplace_back(point)[symbol] =
            At([&] { return "--grid " + symbol; }, [&] { return ParseInteger(size); });
      }
    }
    points = std::move(more);
  }
  return points;
}

Module AtPoint(Module module, const Point& point, const OpTable& ops) {
  if (point.empty()) return module;
  const std::map<std::string, Symbol> symbols = SymbolsOf(module.graph);
  for (const auto& [name, size] : point) {
    const auto found = symbols.find(name);
    if (found == symbols.end()) {
      std::vector<std::string> names;
      for (const auto& [known, symbol] : symbols) names.push_back(known);
      Fail("no input has the symbolic size '{}'{}", name, Suggest(name, names));
    }
    const Symbol& symbol = found->second;
    if (size < symbol.min) Fail("{} is at least {}", name, symbol.min);
    if (symbol.max && size > *symbol.max) Fail("{} is at most {}", name, *symbol.max);
    module.symbols[name] = {name, size, size, size};
  }
  return ReadJson(WriteJson(module), ops);  // A symbol with one value is read as that value.
}

std::string ToString(const Point& point) {
  return absl::StrJoin(point, ", ", absl::PairFormatter("="));
}

}  // namespace graphopt::cli
