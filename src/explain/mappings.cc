#include "explain/mappings.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "explain/provenance.h"
#include "formats/output.h"

namespace graphopt {
namespace {

// Numbers names in the order in which they are met. Two graphs may use one name.
class NameList {
 public:
  uint32_t Number(std::string_view name) {
    const auto [entry, is_new] = numbers_.try_emplace(name, static_cast<uint32_t>(names_.size()));
    if (is_new) names_.push_back(name);
    return entry->second;
  }
  Quoted operator[](uint32_t number) const { return {names_[number]}; }

 private:
  absl::flat_hash_map<std::string_view, uint32_t> numbers_;
  std::vector<std::string_view> names_;
};

using Links = std::vector<std::pair<uint32_t, uint32_t>>;

void WriteMap(Output& out, Links& links, const NameList& keys, const NameList& values) {
  std::ranges::sort(links);
  links.erase(std::ranges::unique(links).begin(), links.end());
  out << "{";
  for (size_t i = 0; i < links.size(); ++i) {
    const auto [key, value] = links[i];
    const bool opens = i == 0 || links[i - 1].first != key;
    if (opens) out << (i == 0 ? "\n  " : "],\n  ") << keys[key] << ": [";
    out << (opens ? "" : ", ") << values[value];
  }
  out << (links.empty() ? "}" : "]}");
}

}  // namespace

std::string WriteNodeMappings(const OptimizationRecord& record) {
  const OriginLog& log = record.origins;
  NameList inputs, outputs;
  for (const OriginId id : log.ids()) {
    if (log.is_source(id)) inputs.Number(log[id].node);
  }
  Provenance provenance(log);
  Links forwards, backwards;
  for (const Item& item : record.output) {
    const uint32_t output = outputs.Number(item.name);
    for (const OriginId source : provenance.SourcesOf(item.origin)) {
      forwards.emplace_back(inputs.Number(log[source].node), output);
      backwards.emplace_back(output, forwards.back().first);
    }
  }
  Output out;
  WriteMap(out << "{\"version\": 2.0, \"preToPost\": ", forwards, inputs, outputs);
  WriteMap(out << ",\n \"postToPre\": ", backwards, outputs, inputs);
  return std::move(out << ",\n \"cppCodeToPost\": {}, \"postToCppCode\": {}}\n").Take();
}

}  // namespace graphopt
