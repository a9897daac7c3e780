#include <algorithm>

#include "explain/record_files.h"
#include "formats/history.h"

namespace graphopt {
namespace {

void WriteItem(Output& out, const Item& item, const Fate* fate) {
  Object object(out);
  object.Text("graph", item.graph);
  object.Text("node", item.name);
  object.Key("origin") << item.origin.index;
  if (item.location) object.Key(item.borrows_location ? "near" : "location") << item.location.index;
  if (fate != nullptr) {
    object.Text("fate", fate->lives ? "lives" : "removed");
    if (fate->removed_by != nullptr) object.Text("removed_by", fate->removed_by->ToString());
  }
  object.Text("kind", Item::kKindNames[static_cast<size_t>(item.kind)]);
  object.Text("op", item.op);
  object.Text("type", item.type);
  object.Text("target", item.target);
  if (item.seconds > 0) {
    object.Key("seconds") << item.seconds;
    object.Text("bound", Item::kBoundNames[static_cast<size_t>(item.bound)]);
  }
  WriteList(object.Key("operands"), item.operands, [&](uint32_t index) { out << index; });
  object.Text("text", item.text);
}

void WriteProvenance(Output& out, const OptimizationRecord& record) {
  const std::vector<Fate> fates = record.FindFates();
  Object file(out);
  file.Key("version") << kArtifactsVersion;
  WriteLocations(file.Key("locations"), record.locations);
  WriteList(
      file.Key("input"), record.input,
      [&](const Item& item) { WriteItem(out, item, &fates[item.origin.index]); }, kItemPerLine);
  WriteList(
      file.Key("output"), record.output, [&](const Item& item) { WriteItem(out, item, nullptr); },
      kItemPerLine);
  WriteOrigins(file.Key("history"), record.origins);
}

void WriteDecision(Output& out, const Decision& decision, const Location& location) {
  Object object(out);
  object.Key("version") << kArtifactsVersion;
  object.Text("pass", decision.pass);
  object.Key("applied") << (decision.applied ? "true" : "false");
  object.Text("code", decision.code);
  object.Text("node", decision.node);
  object.Text("message", decision.message);
  object.Text("file", location.file);
  if (location.line != 0) object.Key("line") << location.line;
  if (decision.location) object.Key("location") << decision.location.index;
  WriteList(object.Key("origins"), decision.origins, [&](OriginId id) { out << id.index; });
  if (decision.gain.seconds > 0) object.Key("gain_seconds") << decision.gain.seconds;
  if (decision.gain.bytes > 0) object.Key("gain_bytes") << decision.gain.bytes;
}

void WriteMeasures(Output& out, const Measures& measures) {
  Object object(out);
  object.Key("calls") << measures.cost.calls;
  object.Key("seconds") << measures.cost.seconds;
  object.Key("saved_bytes") << measures.saved_bytes;
}

void WriteMemory(Output& out, const MemoryProfile& profile) {
  Object memory(out);
  memory.Key("input_bytes") << profile.input_bytes;
  memory.Key("backward_begins") << profile.backward_begins;
  WriteList(memory.Key("curve"), profile.curve, [&](const MemoryProfile::Point& point) {
    out << "[" << point.call << ", " << point.bytes << ", " << point.origin.index << "]";
  });
  const auto write_holding = [&](const MemoryProfile::Holding& holding) {
    Object object(out);
    object.Text("role", MemoryProfile::Holding::kRoleNames[static_cast<size_t>(holding.role)]);
    object.Text("op", holding.op);
    object.Text("type", holding.type);
    if (holding.location) object.Key("location") << holding.location.index;
    object.Key("origin") << holding.origin.index;
    object.Key("count") << holding.count;
    object.Key("bytes") << holding.bytes;
  };
  WriteList(memory.Key("at_peak"), profile.at_peak, write_holding, kItemPerLine);
}

void WriteStatistics(Output& out, const OptimizationRecord& record) {
  Object file(out);
  file.Key("version") << kArtifactsVersion;
  file.Text("target", record.target);
  const auto write_phase = [&](const Phase& phase) {
    Object object(out);
    object.Text("name", phase.name);
    WriteMeasures(object.Key("before"), phase.before);
    WriteMeasures(object.Key("after"), phase.after);
  };
  WriteList(file.Key("phases"), record.phases, write_phase, kItemPerLine);
  std::map<std::pair<std::string_view, bool>, size_t> counts;
  for (const Decision& decision : record.decisions) ++counts[{decision.pass, decision.applied}];
  const auto write_pass = [&](const auto& pass) {
    Object object(out);
    object.Text("name", pass.first);
    object.Key("applied") << counts[{pass.first, true}];
    object.Key("declined") << counts[{pass.first, false}];
    object.Text("summary", pass.second);
  };
  WriteList(file.Key("passes"), record.passes, write_pass, kItemPerLine);
  WriteList(file.Key("warnings"), record.warnings,
            [&](const std::string& text) { out << Quoted{text}; });
  if (record.memory_before) WriteMemory(file.Key("memory_before"), *record.memory_before);
  if (record.memory_after) WriteMemory(file.Key("memory_after"), *record.memory_after);
}

}  // namespace

void AddRecordFiles(const OptimizationRecord& record, Files& files) {
  Output provenance, remarks, statistics;
  WriteProvenance(provenance, record);
  for (const Decision& decision : record.decisions) {
    WriteDecision(remarks, decision, record.location(decision.location));
    remarks << "\n";
  }
  WriteStatistics(statistics, record);
  files["provenance.json"] = std::move(provenance << "\n").Take();
  files["remarks.jsonl"] = std::move(remarks).Take();
  files["statistics.json"] = std::move(statistics << "\n").Take();
}

}  // namespace graphopt
