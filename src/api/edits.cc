#include "api/edits.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "analysis/typer.h"
#include "analysis/verify.h"
#include "explain/provenance.h"
#include "formats/output.h"
#include "passes/canonicalize/normalize.h"

namespace graphopt {
namespace {

// The two graphs share their ids, since one began as a copy of the other.
class Editor {
 public:
  Editor(const Graph& before, const Graph& after, const OriginLog& log)
      : before_(before), after_(after), log_(log), symbols_(after) {
    for (const NodeId id : before.nodes()) originals_[before[id].label.name] = id;
    for (const NodeId id : after.nodes()) Classify(id);
  }

  void Write(Output& out) {
    const auto write_name = [&](NodeId id) { out << Quoted{after_[id].label.name}; };
    out << R"({"kept": [)";
    out.Join(NodesThatAre(Treatment::kKept), ", ", write_name);
    out << R"(], "absorbed": [)";
    out.Join(NodesThatAre(Treatment::kAbsorbed), ", ", write_name);
    out << R"(], "sources": {)";
    WriteSources(out);
    out << R"(}, "successors": {)";
    WriteSuccessors(out);
    out << "}}";
  }

 private:
  enum class Treatment : uint8_t { kBuilt, kKept, kAbsorbed };

  void Classify(NodeId id) {
    const auto found = originals_.find(after_[id].label.name);
    if (found == originals_.end()) return;
    const NodeId original = found->second;
    if (after_[id].is_call()) {
      if (!CanStay(original, id) || (original != id && !AbsorbNormalForm(original, id))) return;
    } else if (original != id) {
      return;
    }
    treatments_[id] = Treatment::kKept;
  }

  // Whether the original, in the place of `id`, would have its operands and give the same types.
  bool CanStay(NodeId original, NodeId id) const {
    const auto is_available = [&](ValueId operand) {
      const ValueId successor = after_.Successor(operand);
      return IsAlive(successor) ? after_.Precedes(after_.producer(successor), id)
                                : IsComputable(operand);
    };
    return TypesOf(before_, before_.results(original)) == TypesOf(after_, after_.results(id)) &&
           std::ranges::all_of(before_.operands(original), is_available);
  }

  // Succeeds if the nodes that end at `last` are the original's normal form, and nothing more.
  bool AbsorbNormalForm(NodeId original, NodeId last) {
    absl::flat_hash_set<ValueId> operands;
    for (const ValueId operand : before_.operands(original)) {
      // A view that was relaxed to a reshape may not take the strides that it has now.
      if (&after_.type(after_.Successor(operand)) != &before_.type(operand)) return false;
      operands.insert(after_.Successor(operand));
    }
    absl::flat_hash_map<NodeId, uint32_t> wanted;  // How often the nodes seen so far read each.
    std::vector<NodeId> form;
    for (NodeId id = last; id == last || !wanted.empty(); id = after_.previous(id)) {
      const Cause* cause = log_[after_[id].label.origin].made_by;
      if (cause == nullptr || !IsNormalizingRule(*cause)) return false;
      if (id != last &&
          (treatments_[id] == Treatment::kKept || wanted[id] != after_.num_uses(id))) {
        return false;
      }
      wanted.erase(id);
      form.push_back(id);
      for (const ValueId operand : after_.operands(id)) {
        if (!operands.contains(operand)) ++wanted[after_.producer(operand)];
      }
    }
    for (const NodeId id : form) treatments_[id] = Treatment::kAbsorbed;
    return true;
  }

  bool IsAlive(ValueId value) const { return !after_.is_erased(after_.producer(value)); }
  bool IsComputable(ValueId value) const {
    const std::optional<Size>& size = before_.type(value).value;
    return size && symbols_.CanCompute(*size);
  }

  std::vector<NodeId> NodesThatAre(Treatment treatment) {
    std::vector<NodeId> nodes;
    for (const NodeId id : after_.nodes()) {
      if (treatments_[id] == treatment) nodes.push_back(id);
    }
    return nodes;
  }

  void WriteSources(Output& out) {
    std::vector<const Label*> labels;
    for (const NodeId id : after_.nodes()) {
      if (treatments_[id] == Treatment::kBuilt) labels.push_back(&after_[id].label);
    }
    Provenance provenance(log_);
    out.Join(labels, ", ", [&](const Label* label) {
      out << Quoted{label->name} << ": [";
      out.Join(provenance.SourcesOf(label->origin), ", ",
               [&](OriginId source) { out << Quoted{log_[source].node}; });
      out << "]";
    });
  }

  void WriteSuccessors(Output& out) {
    std::vector<NodeId> nodes;
    for (const NodeId id : before_.nodes()) {
      const auto is_replaced = [&](ValueId result) { return after_.Successor(result) != result; };
      if (before_[id].returns_tuple || after_.is_erased(id) ||
          std::ranges::any_of(before_.results(id), is_replaced)) {
        nodes.push_back(id);
      }
    }
    out.Join(nodes, ", ", [&](NodeId id) {
      const bool is_list = before_[id].returns_tuple || before_.num_results(id) != 1;
      out << Quoted{before_[id].label.name} << (is_list ? ": [" : ": ");
      out.Join(before_.results(id), ", ", [&](ValueId result) {
        const ValueId successor = after_.Successor(result);
        if (IsAlive(successor) && !after_.label(successor).name.empty()) {
          out << R"({"node": )" << Quoted{after_.label(successor).name} << "}";
        } else if (IsComputable(result)) {
          out << R"({"size": )" << Quoted{before_.type(result).value->ToString()} << "}";
        } else {
          out << "null";
        }
      });
      if (is_list) out << "]";
    });
  }

  const Graph& before_;
  const Graph& after_;
  const OriginLog& log_;
  const InputSymbols symbols_;
  absl::flat_hash_map<std::string_view, NodeId> originals_;
  SideTable<NodeId, Treatment> treatments_;  // Of the nodes of `after`.
};

}  // namespace

std::string WriteEdits(const Module& before, const Module& after) {
  Output out;
  Editor(before.graph, after.graph, after.origins).Write(out << "[");
  if (after.backward) {
    Editor(before.backward->graph, after.backward->graph, after.origins).Write(out << ", ");
  }
  return std::move(out << "]").Take();
}

}  // namespace graphopt
