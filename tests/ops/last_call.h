#pragma once

#include <fmt/ranges.h>

#include <string>
#include <string_view>
#include <vector>

#include "analysis/node_call.h"
#include "formats/text.h"

namespace graphopt {

// A graph that ends in one call. `n` may be 0 or 1, while `b` and `s` are at least 2.
class LastCall {
 public:
  LastCall(std::string_view inputs, std::string_view call)
      : module_(ParseText(fmt::format("symbol b(min=2) symbol s(min=2) "
                                      "graph({}) {{ y = {}  return None }}",
                                      inputs, call),
                          OpTable::BuiltIn())),
        id_(module_.graph.previous(module_.graph.last())) {}

  std::string types() const {
    std::vector<std::string> types;
    for (const ValueId result : module_.graph.results(id_)) {
      types.push_back(ToString(module_.graph.type(result)));
    }
    return fmt::to_string(fmt::join(types, "; "));
  }
  Effects effects() const { return EffectsOf(module_.graph, id_); }
  bool bears_rounding(std::string_view parameter) const {
    return ToleratesRounding(NodeCall(module_.graph, id_), parameter);
  }
  bool is_no_op() const {
    const NodeCall call(module_.graph, id_);
    return call.op().is_no_op(call);
  }

 private:
  Module module_;
  NodeId id_;
};

struct Row {
  std::string_view inputs, call;
  std::string expected;
};

}  // namespace graphopt
