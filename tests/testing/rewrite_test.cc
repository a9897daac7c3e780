#include "tests/testing/rewrite_test.h"

#include "analysis/node_call.h"
#include "api/boundary.h"
#include "formats/files.h"

namespace graphopt {

Module Parse(std::string_view text) { return ParseModule(text, OpTable::BuiltIn()); }

std::string ErrorOf(std::string_view text) {
  try {
    Parse(text);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

ValueId ValueNamed(const Graph& graph, std::string_view name) {
  for (const NodeId id : graph.nodes()) {
    for (const ValueId result : graph.results(id)) {
      if (graph.label(result).name == name) return result;
    }
  }
  throw std::out_of_range(std::string(name));
}

std::vector<std::string> OpsOf(const Graph& graph) {
  std::vector<std::string> ops;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].is_call())
      ops.emplace_back(graph[id].call != nullptr ? OpName(graph, id) : TargetOf(graph[id]));
  }
  return ops;
}

Module RewriteTest::Optimize(std::string_view text) {
  return ProgramAccess::Unwrap(Rewrite(text).value());
}

void RewriteTest::ExpectOps(std::string_view before, const std::vector<std::string>& ops) {
  EXPECT_EQ(OpsOf(Optimize(before).graph), ops);
}

}  // namespace graphopt
