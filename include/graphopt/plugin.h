// Adds passes and ops to graphopt: docs/plugins.md. It is all headers, and links nothing.
//
//   GRAPHOPT_PLUGIN(acme, registry) {
//     registry.AddRules("fold_scale", "Folds a scale into a linear", {{"linear", FoldScale}});
//   }
//
// Rules may run on several threads at once, for different graphs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graphopt/plugin/op.h"
#include "graphopt/plugin/pass.h"

namespace graphopt::plugin {
inline namespace v1 {

class Registry {
 public:
  explicit Registry(detail::Session session) : session_(session) {}

  // A schema as PyTorch writes it: "acme::swish(Tensor x, float beta=1.0) -> Tensor". `Tensor(a!)`
  // marks an operand that is written, and `Tensor(a)` a first operand that the result is a view of.
  Op AddOp(const std::string& schema) {
    return {session_, session_(&GraphoptApi::add_op, schema.c_str())};
  }

  // A pass that runs `body` on each graph.
  Pass AddPass(const std::string& name, const std::string& summary,
               std::function<void(Graph&)> body) {
    const auto run = [body = std::move(body)](detail::Session session, GraphoptCall) {
      Graph graph(session);
      body(graph);
    };
    return {session_,
            session_(&GraphoptApi::add_pass, name.c_str(), summary.c_str(), detail::HandOver(run))};
  }
  // A pass that is one sweep.
  Pass AddRules(const std::string& name, const std::string& summary, std::vector<Rule> rules) {
    return AddPass(name, summary, [rules = std::move(rules)](Graph& graph) { graph.Sweep(rules); });
  }

 private:
  detail::Session session_;
};

namespace detail {
struct Definition {
  std::function<void(Registry&)> define;

  void operator()(Session session, GraphoptCall) const {
    Registry registry(session);
    define(registry);
  }
};
}  // namespace detail

}  // namespace v1
}  // namespace graphopt::plugin

// Once in a library, at global scope, before the body of a function that takes the Registry.
#define GRAPHOPT_PLUGIN(name, registry)                                                       \
  static void DefineGraphoptPlugin(::graphopt::plugin::Registry&);                            \
  extern "C" __attribute__((visibility("default"))) const GraphoptPlugin* graphopt_plugin() { \
    static ::graphopt::plugin::detail::Definition definition{DefineGraphoptPlugin};           \
    static const GraphoptPlugin plugin{GRAPHOPT_ABI_VERSION, #name,                           \
                                       ::graphopt::plugin::detail::Borrow(definition)};       \
    return &plugin;                                                                           \
  }                                                                                           \
  static void DefineGraphoptPlugin(::graphopt::plugin::Registry& registry)
