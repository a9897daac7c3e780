// Everything that one file holds: a graph, or a forward/backward pair.
#pragma once

#include <absl/container/node_hash_set.h>

#include <array>
#include <map>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "ir/origin.h"

namespace graphopt {

enum class Stage : uint8_t { kPreGrad, kPostGrad };
inline constexpr std::array<std::string_view, 2> kStageNames = {"pre_grad", "post_grad"};

// What a rewrite does to the numbers, from the strongest promise to the weakest.
enum class Numerics : uint8_t { kBitExact, kReassociating, kResampling, kLossy };
inline constexpr std::array<std::string_view, 4> kNumericsNames = {"bit_exact", "reassociating",
                                                                   "resampling", "lossy"};

struct Location {
  std::string file;
  int64_t line = 0;
  std::string code;
  std::string module;

  // "model.py:41", or nothing if the file is not known.
  std::string Brief() const;
  auto operator<=>(const Location&) const = default;
};

// Append-only storage for what a module's graphs point to. Equal things get equal pointers.
class Pool {
 public:
  const Type* Intern(const Type& type) { return &*types_.insert(type).first; }
  const Call* Intern(Call call) { return &*calls_.insert(std::move(call)).first; }
  const Syntax* Intern(Syntax syntax) { return &*syntaxes_.insert(std::move(syntax)).first; }
  const Cause* Intern(const Cause& cause);
  std::string_view Store(std::string_view text);

 private:
  absl::node_hash_set<Type> types_;
  absl::node_hash_set<Call> calls_;
  absl::node_hash_set<Syntax> syntaxes_;
  absl::node_hash_set<Cause> causes_;
  const Cause* last_cause_ = nullptr;  // A rule mostly applies many times in a row.
  std::pmr::monotonic_buffer_resource text_;
};

// The forward's output node takes the program's results and then, as its last `saved.size()`
// operands, the saved values. Its arguments mention only the results.
struct Backward {
  Graph graph;
  std::vector<NodeId> saved;     // The placeholder that receives each saved value.
  std::vector<NodeId> tangents;  // For each result, the placeholder of its gradient, or none.
};

// A copy shares the pool, so the two must stay on one thread.
struct Module {
  std::shared_ptr<Pool> pool = std::make_shared<Pool>();
  Stage stage = Stage::kPreGrad;
  Numerics numerics = Numerics::kBitExact;
  std::map<std::string, Symbol, std::less<>> symbols;  // The declared ones.
  std::vector<Location> locations;
  std::string meta;
  OriginLog origins;
  bool keeps_history = true;  // Otherwise a new node shares the origin of one that it replaces.

  Graph graph;  // The forward, if there is a backward.
  std::optional<Backward> backward;

  // The forward's value for `backward->saved[index]`.
  ValueId saved_value(size_t index) const;
  // Each graph before its subgraphs, and the forward before the backward.
  std::vector<Graph*> AllGraphs();
  std::vector<const Graph*> AllGraphs() const;
  size_t CountCalls() const;
  // The origin of each node, and of each result that has a label of its own.
  std::vector<OriginId> LiveOrigins() const;
  // For a new node that has no name yet, that of its first source.
  Label InInput(Label label) const;
};

// "node 'y' (model.py:41)", for messages.
std::string DescribeNode(const Module& module, const Label& label);

// Looks up an enum by one of the name arrays above.
size_t ParseChoice(std::string_view what, std::string_view name,
                   absl::Span<const std::string_view> names);

}  // namespace graphopt
