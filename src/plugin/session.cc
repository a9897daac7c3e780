#include "plugin/session.h"

namespace graphopt::host {
namespace {

int HasFailed(Session& session) { return session.failure ? 1 : 0; }

void FailWith(Session& /*session*/, int kind, const char* message) {
  if (kind == GRAPHOPT_INVALID) throw Invalid(message);
  if (kind == GRAPHOPT_UNDECIDED) throw Undecided(message);
  Misuse("it threw: {}", message);
}

const GraphoptApi& Table() {
  static const GraphoptApi kTable = [] {
    GraphoptApi api{
        .version = GRAPHOPT_ABI_VERSION, .has_failed = kEntry<HasFailed>, .fail = kEntry<FailWith>};
    for (const auto add : {AddValueFunctions, AddCallFunctions, AddOpFunctions, AddPassFunctions,
                           AddRuleFunctions}) {
      add(api);
    }
    return api;
  }();
  return kTable;
}

}  // namespace

void Session::Run(const GraphoptCallback& callback, GraphoptCall subject) {
  callback.run(&Table(), this, callback.data, subject);
  if (!failure) return;
  try {
    std::rethrow_exception(std::exchange(failure, {}));
  } catch (const std::logic_error& misuse) {
    const std::string place =
        attempt != nullptr ? " at " + rewriter->blame().Where(attempt->root) : "";
    throw PluginFault(fmt::format("{}{}: {}", who, place, misuse.what()));
  }
}

GraphoptValue Session::Hold(Arg value) {
  if (value.is_none()) return 0;
  values_.push_back(std::move(value));
  return values_.size() - 1;
}

Arg Session::Get(GraphoptValue handle) const {
  if (handle >= values_.size()) Misuse("it used a value of another run");
  Arg value = values_[handle];
  if (rewriter == nullptr) return value;
  value.ReplaceRefs([&](Ref ref) {
    const Graph& graph = rewriter->graph();
    const ValueId successor = graph.Successor({ref.index});
    if (graph.is_erased(graph.producer(successor))) Misuse("it used a value that has been removed");
    return ToArg(successor);
  });
  return value;
}

const Args& Session::Items(GraphoptValue list) const {
  static const Args kNone;
  const Arg& value = values_.at(list);
  if (!value.is_sequence() && !value.is_none()) GiveUp("an argument is not a list");
  return value.is_none() ? kNone : value.items();
}

const char* Session::HoldText(std::string_view text) {
  return values_.emplace_back(std::string(text)).get<std::string>().c_str();
}

NodeId Session::Node(GraphoptCall handle) const {
  const Graph& graph = In(rewriter, "a pass").graph();
  const NodeId node{handle};
  if (handle >= graph.id_limit() || graph.is_erased(node) || !graph[node].is_call())
    Misuse("it used a call that is not in the graph");
  return node;
}

void Session::RelyOn(NodeId node) const {
  if (attempt != nullptr) rewriter->RelyOn(node);
}

SharedCallback Adopt(const GraphoptCallback& callback) {
  return {new GraphoptCallback(callback), [](const GraphoptCallback* adopted) {
            if (adopted->release != nullptr) adopted->release(adopted->data);
            delete adopted;
          }};
}

}  // namespace graphopt::host
