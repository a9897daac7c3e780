#include "explain/report.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>

#include "explain/narrate.h"
#include "explain/paths.h"
#include "explain/picture.h"
#include "explain/summary.h"

namespace graphopt {
namespace {

using Data = nlohmann::json;

constexpr std::string_view kPage =
#include "report_page.inc"
    ;

// What the page's script shows of the two graphs. It refers to nodes by their positions.
class GraphReporter {
 public:
  GraphReporter(RecordIndex& index, Summary& summary)
      : record_(index.record()), index_(index), summary_(summary) {}

  Data Gather(const Layouter& lay_out) {
    Data data;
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
  Data NodeOf(const Item& item, bool is_input, uint32_t box) {
    const Story past = index_.WhereFrom({item.origin});
    const Story future = is_input ? index_.WhatBecameOf({item.origin}) : Story();
    const Story& told = is_input ? future : past;
    const Places places = summary_.PlacesOf(past.roots, item.location);
    if (!is_input) summary_.AddCost(item, places);
    Data story = Data::array();  // Siblings have most sentences in common.
    for (std::string& line : is_input ? NarrateFate(index_, {item.origin}, future)
                                      : NarrateDescent(index_, item, past)) {
      const auto [entry, is_new] = numbers_.try_emplace(line, sentences_.size());
      if (is_new) sentences_.push_back(std::move(line));
      story.push_back(entry->second);
    }
    Data node = Data::object();
    node["graph"] = item.graph;
    node["name"] = item.name;
    node["text"] = item.text;
    node["type"] = item.type;
    node["box"] = box;
    node["places"] = places;
    node["links"] = told.items;
    node["story"] = std::move(story);
    if (!item.is_call()) node["passive"] = true;
    if (item.kind == Item::Kind::kWeight) node["path"] = PathOf(item);
    if (item.kind == Item::Kind::kUnknownCall) node["unknown"] = true;
    if (!IsRoutine(index_, told)) node["rewritten"] = true;
    if (!told.refusals.empty()) node["declined"] = true;
    return node;
  }

  const OptimizationRecord& record_;
  RecordIndex& index_;
  Summary& summary_;
  absl::flat_hash_map<std::string, size_t> numbers_;
  std::vector<std::string> sentences_;
};

// Without a "<", nothing in the data can end its script element.
std::string Embed(const Data& data) {
  return absl::StrReplaceAll(data.dump(-1, ' ', false, Data::error_handler_t::replace),
                             {{"<", "\\u003c"}});
}

}  // namespace

std::string WriteReport(const OptimizationRecord& record, const Registry& registry,
                        std::string_view title, const Layouter& lay_out) {
  RecordIndex index(record, registry);
  Summary summary(index, registry);
  // The page opens on the summary, and parses the graphs only when they are asked for.
  const std::string graphs = Embed(GraphReporter(index, summary).Gather(lay_out));
  return absl::StrReplaceAll(std::string(kPage),
                             {{"{{data}}", Embed(summary.Gather(title))}, {"{{graphs}}", graphs}});
}

}  // namespace graphopt
