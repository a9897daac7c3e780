#include "rewrite/blame.h"

#include "analysis/node_call.h"

namespace graphopt {

std::string Blame::Where(NodeId node) const {
  const Label label = module_.InInput(unit_.graph[node].label);
  const std::string line = label.location ? module_.locations[label.location.index].Brief() : "";
  return line.empty() ? fmt::format("node '{}'", label.name) : line;
}

std::string Blame::Effect(NodeId node) const {
  const Effects effects = EffectsOf(unit_.graph, node);
  if (effects.barrier) {
    return fmt::format("perhaps changed by the unknown op {} at {}", TargetOf(unit_.graph[node]),
                       Where(node));
  }
  if (!effects.writes.empty()) return fmt::format("written in place at {}", Where(node));
  return fmt::format("kept in order by the {} at {}",
                     effects.random ? "random draw" : "collective or assertion", Where(node));
}

std::string Blame::Write(ValueId value) const {
  return Effect(unit_.facts.storage().LastWrite(value));
}

std::string Blame::Barrier(NodeId earlier, NodeId later) const {
  constexpr int kMaxSteps = 256;  // A refusal must not cost a scan of the graph.
  const Graph& graph = unit_.graph;
  NodeId id = later;
  for (int step = 0; step < kMaxSteps && id != earlier && graph.previous(id);
       ++step, id = graph.previous(id)) {
    const Effects effects = EffectsOf(graph, id);
    const bool may_open = effects.barrier || !effects.writes.empty();
    if (may_open && !unit_.facts.storage().InSameRegion(graph.previous(id), id)) return Effect(id);
  }
  return fmt::format("perhaps changed by an unknown op between {} and {}", Where(earlier),
                     Where(later));
}

std::string Blame::Observer(ValueId value) const {
  const Graph& graph = unit_.graph;
  const NodeId observer = unit_.facts.visible_strides().ObserverOf(value);
  if (observer == graph.last()) return IsForward() ? "the caller or the backward" : "the caller";
  return Call(observer);
}

std::string Blame::Call(NodeId node) const {
  const std::string_view op = OpName(unit_.graph, node);
  return fmt::format("the {} at {}", op.empty() ? TargetOf(unit_.graph[node]) : op, Where(node));
}

std::string Blame::Sharing(ValueId value, ValueId other) const {
  Storage& storage = unit_.facts.storage();
  const NodeId definition = unit_.graph.producer(value);
  if (storage.IsWrittenAfter(value, definition)) return "it is " + Write(value);
  if (const NodeId observer = storage.OffsetObserver(value))
    return fmt::format("{} may see its offset in its storage", Call(observer));
  if (storage.Escapes(value)) {
    return fmt::format("it is {}, itself or through a view",
                       IsForward() ? "returned or saved" : "returned");
  }
  if (storage.IsWrittenAfter(other, definition) ||
      (storage.IsExternal(other) && storage.IsWritten(other))) {
    return "its source is " + Write(other);
  }
  if (storage.WouldSaveCallers(value, other)) {
    return fmt::format(
        "autograd may save it for {}, and the caller may write to its source, which is {}",
        Call(storage.Saver(value)), storage.IsExternal(other) ? "an input" : "returned");
  }
  return "its source is an input, which an unknown op may change before it is read";
}

}  // namespace graphopt
