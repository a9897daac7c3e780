// All that is known of one optimization: both graphs, what leads from one to the other, and why.
//
// It is what `explain` and `report` read, so they need no op table and run no pass.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/cost.h"
#include "explain/listing.h"
#include "explain/memory_profile.h"

namespace graphopt {

struct Measures {
  Cost cost;
  double saved_bytes = 0;
};

// A stretch of passes over which measures compare. Differentiation adds calls, so it begins
// another.
struct Phase {
  std::string name;
  Measures before, after;
};

// A rewrite that was applied or declined.
struct Decision {
  std::string pass;
  bool applied;
  std::string code, node, message;
  LocationId location;
  std::vector<OriginId> origins;  // Of the nodes that it is about.
  Gain gain;

  // A refusal's code is its reason, so a user's rule names itself in the message, as in "the
  // rule 'silu'". Empty if none does.
  std::string_view NamedRule() const;
};

inline constexpr std::string_view kTracer = "aot_autograd", kInlined = "inlined";

// A node that PyTorch traced from the result of an earlier optimization.
struct Trace {
  std::string graph, node;
  std::string earlier_node;
  // "forward", "backward", or `kInlined` if it comes from inside a subgraph that the node calls.
  std::string rule;
  size_t slice = 0, slices = 0;  // For the gradient of one operand of a concat.
};

struct OptimizationRecord {
  std::shared_ptr<Pool> pool = std::make_shared<Pool>();  // Holds the text of `origins`.
  std::vector<Location> locations;
  OriginLog origins;
  Listing input, output;
  std::vector<Decision> decisions;

  std::string target;
  std::vector<Phase> phases;
  // Both are of a pair if the output is one. Artifacts of earlier releases have neither.
  std::optional<MemoryProfile> memory_before, memory_after;
  std::vector<std::pair<std::string, std::string>> passes;  // Those that ran, with their summaries.
  std::vector<std::string> warnings;

  // Adds a run, with its decisions. After the first, `traces` join its input to the output so far.
  // `differentiated` is the pair as the run first made it, if it made one.
  void AddRun(const Module& before, const Module& after, std::vector<Decision> decided,
              absl::Span<const Trace> traces, const Backend& pricer,
              const std::optional<MemoryProfile>& differentiated);

  // Whether the entry is where a line of the user's first shows.
  bool IsRoot(OriginId id) const;
  // An empty one for none.
  const Location& location(LocationId id) const;
  std::vector<Fate> FindFates() const;
};

}  // namespace graphopt
