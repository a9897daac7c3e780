#include "ir/module.h"

#include <algorithm>

#include "ir/error.h"

namespace graphopt {

std::string Location::Brief() const {
  return file.empty() ? "" : fmt::format("{}:{}", file.substr(file.rfind('/') + 1), line);
}

const Cause* Pool::Intern(const Cause& cause) {
  if (last_cause_ != nullptr && *last_cause_ == cause) return last_cause_;
  auto found = causes_.find(cause);
  if (found == causes_.end()) found = causes_.insert({Store(cause.pass), Store(cause.rule)}).first;
  return last_cause_ = &*found;
}

std::string_view Pool::Store(std::string_view text) {
  if (text.empty()) return {};
  char* copy = static_cast<char*>(text_.allocate(text.size(), 1));
  std::ranges::copy(text, copy);
  return {copy, text.size()};
}

ValueId Module::saved_value(size_t index) const {
  const size_t results = graph.num_operands(graph.last()) - backward->saved.size();
  return graph.operand(graph.last(), static_cast<uint32_t>(results + index));
}

std::vector<Graph*> Module::AllGraphs() {
  std::vector<Graph*> graphs = {&graph};
  if (backward) graphs.push_back(&backward->graph);
  for (size_t i = 0; i < graphs.size(); ++i) {
    for (Graph::Subgraph& subgraph : graphs[i]->subgraphs) graphs.push_back(&subgraph.graph);
  }
  return graphs;
}

std::vector<const Graph*> Module::AllGraphs() const {
  const std::vector<Graph*> graphs = const_cast<Module*>(this)->AllGraphs();
  return {graphs.begin(), graphs.end()};
}

size_t Module::CountCalls() const {
  size_t calls = 0;
  for (const Graph* each : AllGraphs()) {
    for (const NodeId id : each->nodes()) calls += (*each)[id].is_call() ? 1 : 0;
  }
  return calls;
}

std::vector<OriginId> Module::LiveOrigins() const {
  std::vector<OriginId> live;
  for (const Graph* each : AllGraphs()) {
    for (const NodeId id : each->nodes()) {
      live.push_back((*each)[id].label.origin);
      if (!(*each)[id].returns_tuple) continue;
      for (const ValueId result : each->results(id)) {
        if (!each->label(result).name.empty()) live.push_back(each->label(result).origin);
      }
    }
  }
  return live;
}

Label Module::InInput(Label label) const {
  if (!label.name.empty() || !label.origin) return label;
  OriginId source = label.origin;
  while (!origins.is_source(source)) source = origins.consumed(source).front();
  label.name = origins[source].node;
  return label;
}

std::string DescribeNode(const Module& module, const Label& label) {
  std::string text = label.name.empty() ? "a new node" : fmt::format("node '{}'", label.name);
  if (label.location.index < module.locations.size()) {
    const Location& location = module.locations[label.location.index];
    if (!location.file.empty()) text += fmt::format(" ({}:{})", location.file, location.line);
  }
  return text;
}

size_t ParseChoice(std::string_view what, std::string_view name,
                   absl::Span<const std::string_view> names) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) {
    Fail("unknown {} '{}'{}", what, name, Suggest(name, {names.begin(), names.end()}));
  }
  return found - names.begin();
}

}  // namespace graphopt
