#include "passes/memory/codec.h"

#include <absl/container/flat_hash_map.h>

namespace graphopt {
namespace {

// The peak of the bytes that the calls from `first` on make. What none of them reads stays live.
double PeakOfStaged(const Graph& graph, NodeId first) {
  absl::flat_hash_map<ValueId, ValueId> bases;
  absl::flat_hash_map<ValueId, NodeId> last_readers;
  for (NodeId id = first; id.index < graph.id_limit(); ++id.index) {
    if (!graph[id].is_call()) continue;
    const ValueId viewed = ViewedOperand(graph, id);
    for (const ValueId result : graph.results(id))
      bases[result] = viewed ? ValueId(bases[viewed]) : result;
    if (viewed) continue;
    for (const ValueId operand : graph.operands(id)) last_readers[bases[operand]] = id;
  }
  double live = 0, peak = 0;
  for (NodeId id = first; id.index < graph.id_limit(); ++id.index) {
    for (const ValueId result : graph.results(id)) {
      if (bases[result] == result) live += graph.type(result).bytes();
    }
    peak = std::max(peak, live);
    for (const ValueId operand : graph.operands(id)) {
      const ValueId base = bases[operand];
      if (!base || last_readers[base] != id) continue;
      live -= graph.type(base).bytes();
      last_readers[base] = {};
    }
  }
  return peak;
}

}  // namespace

std::optional<Codec> MeasureCodec(PairEditor& editor, const std::function<Outcome()>& edit) {
  const Graph &forward = editor.forward().graph(), &backward = editor.backward().graph();
  const NodeId encoder{forward.id_limit()}, decoder{backward.id_limit()};
  const Backend& backend = editor.forward().context().backend();
  std::optional<Codec> codec;
  editor.Try(forward.result(forward.first()), [&] {
    if (!Rewriter::Attempt(edit).applied) return Outcome{};
    codec = {.encoding_bytes = PeakOfStaged(forward, encoder),
             .decoding_bytes = PeakOfStaged(backward, decoder)};
    for (NodeId id = encoder; id.index < forward.id_limit(); ++id.index)
      codec->seconds += backend.Price(forward, id).seconds;
    for (NodeId id = decoder; id.index < backward.id_limit(); ++id.index) {
      codec->seconds += backend.Price(backward, id).seconds;
      if (backward[id].kind() == NodeKind::kPlaceholder)
        codec->bytes += backward.type(backward.result(id)).bytes();
    }
    return Outcome{};
  });
  return codec;
}

}  // namespace graphopt
