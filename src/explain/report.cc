#include "explain/report.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>
#include <set>

#include "explain/narrate.h"
#include "explain/picture.h"
#include "explain/sources.h"

namespace graphopt {
namespace {

using Data = nlohmann::json;

constexpr std::string_view kPage =
#include "report_page.inc"
    ;

// Everything that the page's script shows. It refers to nodes and lines by their positions.
class Reporter {
 public:
  Reporter(const OptimizationRecord& record, const Registry& registry)
      : record_(record), index_(record, registry) {}

  Data Gather(std::string_view title, const Layouter& lay_out) {
    Data data = {{"title", title}, {"target", record_.target}, {"warnings", record_.warnings}};
    data["source"] = Source();
    data["phases"] = Phases();
    data["passes"] = Passes();
    data["misses"] = Misses();
    for (const bool is_input : {true, false}) {
      const Listing& items = is_input ? record_.input : record_.output;
      const Picture picture = DrawDataflow(items);
      Data nodes = Data::array();
      for (size_t i = 0; i < items.size(); ++i)
        nodes.push_back(NodeOf(items[i], is_input, picture.boxes[i]));
      data[is_input ? "input" : "output"] = {{"nodes", std::move(nodes)},
                                             {"svg", lay_out(picture.dot).value_or("")}};
    }
    data["sentences"] = std::move(sentences_);
    return data;
  }

 private:
  Data Source() {
    Data rows = Data::array();
    for (const auto& [file, lines] : GatherSources(record_.locations)) {
      for (const auto& [number, text] : lines) {
        rows_[{file, number}] = rows.size();
        rows.push_back({{"file", file}, {"number", number}, {"text", text}});
      }
    }
    return rows;
  }

  void AddRow(LocationId id, std::set<size_t>& rows) const {
    const Location& location = record_.location(id);
    if (!location.file.empty()) rows.insert(rows_.at({location.file, location.line}));
  }

  Data Phases() const {
    const auto measures = [](const Measures& each) {
      return Data{
          {"calls", each.cost.calls}, {"seconds", each.cost.seconds}, {"bytes", each.saved_bytes}};
    };
    Data phases = Data::array();
    for (const Phase& phase : record_.phases) {
      phases.push_back({{"name", phase.name},
                        {"before", measures(phase.before)},
                        {"after", measures(phase.after)}});
    }
    return phases;
  }

  Data Passes() const {
    absl::flat_hash_map<std::string_view, size_t> counts;
    for (const Decision& decision : record_.decisions)
      counts[decision.pass] += decision.applied ? 1 : 0;
    Data passes = Data::array();
    for (const auto& [name, summary] : record_.passes) {
      if (counts[name] > 0)
        passes.push_back({{"name", name}, {"summary", summary}, {"applied", counts[name]}});
    }
    return passes;
  }

  Data Misses() {
    Data misses = Data::array();
    for (const Miss& miss : index_.RankMisses()) {
      std::vector<OriginId> origins;
      for (const Decision* refusal : miss.refusals)
        std::ranges::copy(refusal->origins, std::back_inserter(origins));
      const Decision& first = *miss.refusals.front();
      const std::string line = record_.location(first.location).Brief();
      misses.push_back({{"pass", first.pass},
                        {"code", first.code},
                        {"message", first.message},
                        {"advice", index_.AdviceFor(first.code)},
                        {"where", line.empty() ? first.node : line},
                        {"count", origins.size()},
                        {"seconds", miss.gain.seconds},
                        {"bytes", miss.gain.bytes},
                        {"input", index_.WhereFrom(origins).items}});
    }
    return misses;
  }

  Data NodeOf(const Item& item, bool is_input, uint32_t box) {
    const Story past = index_.WhereFrom({item.origin});
    const Story future = is_input ? index_.WhatBecameOf({item.origin}) : Story();
    std::set<size_t> rows;
    for (const OriginId root : past.roots) AddRow(record_.origins[root].location, rows);
    if (rows.empty()) AddRow(item.location, rows);
    Data story = Data::array();  // Siblings have most sentences in common.
    for (std::string& line : is_input ? NarrateFate(index_, {item.origin}, future)
                                      : NarrateDescent(index_, item, past)) {
      const auto [entry, is_new] = numbers_.try_emplace(line, sentences_.size());
      if (is_new) sentences_.push_back(std::move(line));
      story.push_back(entry->second);
    }
    Data node = {{"graph", item.graph},
                 {"name", item.name},
                 {"text", item.text},
                 {"type", item.type},
                 {"box", box},
                 {"lines", rows},
                 {"links", is_input ? future.items : past.items},
                 {"story", std::move(story)}};
    if (!item.is_call()) node["passive"] = true;
    return node;
  }

  const OptimizationRecord& record_;
  RecordIndex index_;
  std::map<std::pair<std::string, int64_t>, size_t> rows_;
  absl::flat_hash_map<std::string, size_t> numbers_;
  std::vector<std::string> sentences_;
};

}  // namespace

std::string WriteReport(const OptimizationRecord& record, const Registry& registry,
                        std::string_view title, const Layouter& lay_out) {
  const std::string data = Reporter(record, registry)
                               .Gather(title, lay_out)
                               .dump(-1, ' ', false, Data::error_handler_t::replace);
  // Without a "<", nothing in the data can end its script element.
  return absl::StrReplaceAll(std::string(kPage),
                             {{"{{data}}", absl::StrReplaceAll(data, {{"<", "\\u003c"}})}});
}

}  // namespace graphopt
