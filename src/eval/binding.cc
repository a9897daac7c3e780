#include "eval/binding.h"

#include <set>

#include "analysis/verify.h"
#include "eval/weight_notes.h"

namespace graphopt {
namespace {

// "'a', 'b', 'c' and 4 more"
std::string ListSome(const std::vector<std::string>& names) {
  constexpr size_t kShown = 5;
  const std::string shown =
      fmt::format("'{}'", fmt::join(names | std::views::take(kShown), "', '"));
  return names.size() > kShown ? fmt::format("{} and {} more", shown, names.size() - kShown)
                               : shown;
}

void FailUnlessMatched(std::string_view what, const std::vector<std::string>& missing,
                       const std::vector<std::string>& extra) {
  std::vector<std::string> faults;
  const auto plural = [](const auto& names) { return names.size() == 1 ? "" : "s"; };
  if (!missing.empty())
    faults.push_back(fmt::format("missing {}{} {}", what, plural(missing), ListSome(missing)));
  if (!extra.empty()) {
    faults.push_back(fmt::format("extra tensor{} {}: the graph has no such {}", plural(extra),
                                 ListSome(extra), what));
  }
  if (!faults.empty()) Fail("{}", fmt::join(faults, "; "));
}

// A checkpoint may be of a module within the model, or of one around it.
struct Nesting {
  std::string dropped, added;

  std::string NameOf(const std::string& key) const {
    return key.starts_with(dropped) ? added + key.substr(dropped.size()) : key;
  }
};

class WeightFinder {
 public:
  WeightFinder(const WeightNotes& notes, const StoredTensors& file) : notes_(notes), file_(file) {}

  // The entries that hold the weight.
  std::vector<StoredTensors::const_iterator> Find(const std::string& key,
                                                  const Nesting& nesting) const {
    std::vector<StoredTensors::const_iterator> entries;
    for (const std::string& name : notes_.NamesOf(key)) {
      auto entry = file_.find(nesting.NameOf(name));
      if (entry == file_.end()) entry = file_.find(nesting.NameOf(AsInTensorFlow(name)));
      if (entry != file_.end()) entries.push_back(entry);
    }
    return entries;
  }

  // The one under which the file has the most of these.
  Nesting ChooseNesting(const std::vector<std::string>& keys) const {
    const auto lacks = [&](const Nesting& nesting) {
      return [&](const std::string& key) { return Find(key, nesting).empty(); };
    };
    std::vector<Nesting> candidates(1);
    const auto lost = std::ranges::find_if(keys, lacks(candidates.front()));
    if (lost == keys.end()) return {};
    for (size_t dot = lost->find('.'); dot != lost->npos; dot = lost->find('.', dot + 1))
      candidates.push_back({.dropped = lost->substr(0, dot + 1)});
    const std::string ending = "." + *lost;
    for (const std::string& name : file_ | std::views::keys) {
      if (name.ends_with(ending) && candidates.size() < kMaxCandidates)
        candidates.push_back({.added = name.substr(0, name.size() - lost->size())});
    }
    return std::ranges::min(candidates, {}, [&](const Nesting& nesting) {
      return std::ranges::count_if(keys, lacks(nesting));
    });
  }

 private:
  static constexpr size_t kMaxCandidates = 32;

  // BERT's own checkpoints still have these names.
  static std::string AsInTensorFlow(const std::string& name) {
    const std::string module = name.substr(0, name.rfind('.') + 1);
    if (name.ends_with("LayerNorm.weight")) return module + "gamma";
    return name.ends_with("LayerNorm.bias") ? module + "beta" : name;
  }

  const WeightNotes& notes_;
  const StoredTensors& file_;
};

std::vector<NodeId> ListWeights(const Graph& graph) {
  std::vector<NodeId> weights;
  for (const NodeId id : graph.nodes()) {
    if (IsWeight(graph, id)) weights.push_back(id);
  }
  return weights;
}

// A number that the sizes decide, and None, need no tensor.
bool NeedsTensor(const Type& type) { return type.kind != Type::Kind::kNone && !type.value; }

}  // namespace

bool IsWeight(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.kind() > NodeKind::kGetAttr || !graph.type(graph.result(id)).is_tensor()) return false;
  return node.kind() == NodeKind::kGetAttr ? !node.syntax->value
                                           : node.syntax->role != Role::kInput;
}

std::string KeyOf(const Node& weight) {
  return weight.syntax->target.empty() ? std::string(weight.label.name) : weight.syntax->target;
}

StoredTensors BindWeights(const Module& module, const StoredTensors& file, ExtraWeights extras) {
  const Graph& graph = module.graph;
  const WeightNotes notes(module);
  const WeightFinder finder(notes, file);
  const std::vector<NodeId> weights = ListWeights(graph);
  const auto default_of = [&](NodeId id) {
    return notes.DefaultOf(KeyOf(graph[id]), graph.type(graph.result(id)));
  };
  std::vector<std::string> needed, missing, extra;
  for (const NodeId id : weights) {
    if (!default_of(id)) needed.push_back(KeyOf(graph[id]));
  }
  const Nesting nesting = finder.ChooseNesting(needed);

  StoredTensors bound;
  std::set<std::string_view> known;
  for (const NodeId id : weights) {
    const auto entries = finder.Find(KeyOf(graph[id]), nesting);
    for (const auto& entry : entries) {
      known.insert(entry->first);
      if (HaveEqualContents(entry->second, entries.front()->second)) continue;
      Fail("the tensors '{}' and '{}' differ, but in the graph they are one tied weight",
           entries.front()->first, entry->first);
    }
    if (const auto tensor = entries.empty() ? default_of(id) : entries.front()->second) {
      bound.emplace(graph[id].label.name, *tensor);
    } else {
      missing.push_back(nesting.NameOf(KeyOf(graph[id])));
    }
  }
  for (const std::string& key : notes.unused()) {
    for (const auto& entry : finder.Find(key, nesting)) known.insert(entry->first);
  }
  for (const std::string& name : file | std::views::keys) {
    if (extras == ExtraWeights::kFail && !known.contains(name) && !notes.Ignores(name))
      extra.push_back(name);
  }
  for (const NodeId id : Placeholders(graph)) {
    if (!std::ranges::binary_search(extra, graph[id].label.name) || IsWeight(graph, id)) continue;
    Fail("extra tensor '{}': in the graph that is an input, and no parameter or buffer",
         graph[id].label.name);
  }
  FailUnlessMatched("weight", missing, extra);
  SizeBinding sizes;
  FitSizes(module, bound, sizes);
  return bound;
}

StoredTensors KeyWeights(const Module& module, const StoredTensors& bound) {
  const Graph& graph = module.graph;
  const WeightNotes notes(module);
  StoredTensors file;
  for (const NodeId id : ListWeights(graph)) {
    const auto found = bound.find(graph[id].label.name);
    if (found == bound.end()) continue;
    const std::string key = KeyOf(graph[id]);
    std::optional<StoredTensor> implied = notes.DefaultOf(key, graph.type(graph.result(id)));
    for (const std::string& name : notes.NamesOf(key)) {
      if (!file.contains(name)) continue;
      if (!HaveEqualContents(*(implied = file.at(name)), found->second))
        Fail("two weights that differ are both named '{}'", name);
    }
    if (!implied || !HaveEqualContents(*implied, found->second)) file.emplace(key, found->second);
  }
  return file;
}

void BindPacks(const Graph& graph, StoredTensors& bound) {
  const auto is_bound = [&](std::string_view name) { return bound.contains(name); };
  for (const NodeId id : ListWeights(graph)) {
    const std::vector<std::string>& members = graph[id].syntax->members;
    if (members.empty() || is_bound(graph[id].label.name) ||
        !std::ranges::all_of(members, is_bound))
      continue;
    const Type& type = graph.type(graph.result(id));
    Size bytes = type.numel() * ByteWidth(type.dtype);
    for (const std::string& member : members) bytes = bytes - std::ssize(bound.at(member).bytes());
    if (bytes != 0) Fail("the members of the pack '{}' do not fill it", graph[id].label.name);
    const auto write = [&](const ByteSink& sink) {
      for (const std::string& member : members) TensorStream::Of(bound.at(member)).write(sink);
    };
    bound.emplace(graph[id].label.name,
                  TensorStream{type.dtype, ToDims(type.shape), write}.Collect());
  }
}

StoredTensors BindInputs(const Module& module, const StoredTensors& file) {
  StoredTensors bound, left = file;
  const auto bind = [&](const Node& input) {
    auto entry = left.find(input.label.name);
    if (entry == left.end()) entry = left.find(input.syntax->target);
    if (entry == left.end()) return false;
    bound.emplace(input.label.name, std::move(left.extract(entry).mapped()));
    return true;
  };
  const Graph& graph = module.graph;
  std::vector<std::string> missing, extra;
  for (NodeId id = graph.first(); graph[id].kind() == NodeKind::kPlaceholder; id = graph.next(id)) {
    if (!IsWeight(graph, id) && !bind(graph[id]) && NeedsTensor(graph.type(graph.result(id))))
      missing.emplace_back(graph[id].label.name);
  }
  for (const NodeId id : module.backward ? module.backward->tangents : std::vector<NodeId>()) {
    if (id) bind(module.backward->graph[id]);
  }
  std::ranges::copy(left | std::views::keys, std::back_inserter(extra));
  FailUnlessMatched("input", missing, extra);
  return bound;
}

}  // namespace graphopt
