#include "explain/narrate.h"

#include <absl/strings/ascii.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "explain/paths.h"
#include "ir/error.h"

namespace graphopt {
namespace {

constexpr size_t kNamesShown = 8, kLinesShown = 6, kTextShown = 160;

std::string Enumerate(const std::vector<std::string_view>& names) {
  const std::string shown = fmt::to_string(fmt::join(names | std::views::take(kNamesShown), ", "));
  return names.size() <= kNamesShown
             ? shown
             : fmt::format("{} and {} more", shown, names.size() - kNamesShown);
}

std::string Show(const Item& item) {
  const std::string start = fmt::format("{:.{}}", item.text, kTextShown);
  return fmt::format("{}{}{}{}", start, start.size() < item.text.size() ? " ..." : "",
                     item.type.empty() ? "" : ": ", item.type);
}

std::string PartOf(const Item& item) { return item.graph == "graph" ? "" : "'s " + item.graph; }

class Narrator {
 public:
  explicit Narrator(const RecordIndex& index) : index_(index), record_(index.record()) {}

  template <class... Parts>
  void Say(fmt::format_string<Parts...> format, Parts&&... parts) {
    lines.push_back(fmt::format(format, std::forward<Parts>(parts)...));
  }

  // The nodes by source line, with their modules.
  void SayRoots(absl::Span<const OriginId> roots) {
    std::map<std::pair<std::string_view, int64_t>, std::vector<OriginId>> by_line;
    for (const OriginId root : roots)
      by_line[{LocationOf(root).file, LocationOf(root).line}].push_back(root);
    for (const auto& [line, nodes] : by_line | std::views::take(kLinesShown)) {
      std::vector<std::string_view> names;
      std::set<std::string_view> modules;
      for (const OriginId root : nodes) {
        names.push_back(record_.origins[root].node);
        modules.insert(LocationOf(root).module);
      }
      modules.erase("");
      Location location = LocationOf(nodes.front());
      location.module = FoldPaths(modules);
      Say("    {}", Enumerate(names));
      if (location != Location()) Say("      at {}", DescribeLocation(location));
    }
    if (by_line.size() > kLinesShown) Say("    and {} more lines", by_line.size() - kLinesShown);
  }

  // They have one pass and code.
  void SayAlike(absl::Span<const Decision* const> decisions) {
    const Decision& first = *decisions.front();
    Say("  {} [{}] {}", first.applied ? "applied" : "declined", first.code,
        decisions.size() == 1 ? "once" : fmt::format("{} times", decisions.size()));
    // Without its numbers a message is the same for each layer.
    std::vector<std::pair<const Decision*, std::set<OriginId>>> groups;
    std::map<std::string, size_t> indices;
    for (const Decision* decision : decisions) {
      std::string key = decision->message;
      std::erase_if(key, absl::ascii_isdigit);
      key += decision->NamedRule();
      const auto [entry, is_new] = indices.try_emplace(std::move(key), groups.size());
      if (is_new) groups.emplace_back().first = decision;
      for (const OriginId origin : decision->origins)
        groups[entry->second].second.insert(index_.FirstRootOf(origin));
    }
    for (const auto& [example, roots] : groups | std::views::take(kLinesShown)) {
      const size_t indented = lines.size() + 1;
      if (!example->message.empty()) Say("    {}", example->message);
      SayRoots(std::vector(roots.begin(), roots.end()));
      for (size_t i = indented; i < lines.size() && !example->message.empty(); ++i)
        lines[i].insert(0, "  ");
    }
    if (groups.size() > kLinesShown) Say("    and {} other kinds", groups.size() - kLinesShown);
    const std::string_view advice = first.applied ? "" : index_.AdviceFor(first.code);
    if (!advice.empty()) Say("    {}", advice);
  }

  void SayBorrowedLine(const Item& item, absl::Span<const OriginId> roots) {
    const auto has_line = [&](OriginId root) { return !LocationOf(root).file.empty(); };
    if (!item.borrows_location || std::ranges::any_of(roots, has_line)) return;
    Say("  near {}", DescribeLocation(record_.location(item.location)));
  }

  void SaySteps(const Story& story) {
    if (!story.steps.empty()) Say("  rewritten by");
    size_t number = 0;
    for (const auto& [cause, decision, slice] : story.steps) {
      std::string what = decision != nullptr ? decision->message : "";
      if (what.empty() || index_.PassNamed(cause->pass).sentences.contains(cause->rule))
        what = SummaryOf(*cause);
      if (slice) what += fmt::format(", of which this is slice {}", *slice);
      Say("    {}. {} [{}]{}{}", ++number, cause->pass, cause->rule, what.empty() ? "" : ": ",
          what);
    }
  }

  void SayResults(const Story& story) {
    if (story.items.empty()) {
      if (story.removed_by == nullptr)
        return Say("  folded into its users when the graph was read");
      const std::string summary = SummaryOf(*story.removed_by);
      return Say("  removed by {} [{}]{}{}", story.removed_by->pass, story.removed_by->rule,
                 summary.empty() ? "" : ": ", summary);
    }
    Say("  became");
    for (size_t i = 0; i < story.items.size();) {
      const std::string& graph = record_.output[story.items[i]].graph;
      std::vector<std::string_view> names;
      for (; i < story.items.size() && record_.output[story.items[i]].graph == graph; ++i) {
        names.push_back(record_.output[story.items[i]].name);
      }
      Say("    {}{}", graph == "graph" ? "" : graph + ": ", Enumerate(names));
    }
  }

  void SayRefusals(const Story& story) {
    if (!story.refusals.empty()) Say("  declined");
    std::vector<std::string_view> advised;
    for (const Decision* refusal : story.refusals | std::views::take(kLinesShown)) {
      Say("    {} [{}]: {}", refusal->pass, refusal->code, refusal->message);
      const std::string_view advice = index_.AdviceFor(refusal->code);
      if (advice.empty() || std::ranges::count(advised, advice) > 0) continue;
      Say("      {}", advised.emplace_back(advice));
    }
    if (story.refusals.size() > kLinesShown)
      Say("    and {} more", story.refusals.size() - kLinesShown);
  }

  Lines lines;

 private:
  const Location& LocationOf(OriginId id) const {
    return record_.location(record_.origins[id].location);
  }

  std::string SummaryOf(const Cause& cause) const {
    const auto& sentences = index_.PassNamed(cause.pass).sentences;
    if (sentences.contains(cause.rule)) return std::string(sentences.at(cause.rule));
    for (auto [name, summary] : record_.passes) {
      if (name != cause.pass || summary.empty()) continue;
      summary.front() =
          static_cast<char>(std::tolower(static_cast<unsigned char>(summary.front())));
      return summary;
    }
    return "";
  }

  const RecordIndex& index_;
  const OptimizationRecord& record_;
};

}  // namespace

bool IsRoutine(const RecordIndex& index, const Story& story) {
  using enum Pass::Kind;
  return std::ranges::all_of(story.steps, [&](const Story::Step& step) {
    const Pass::Kind kind = index.PassNamed(step.cause->pass).kind;
    return kind == kNormalizing || kind == kLowering || kind == kStoringSavedValues;
  });
}

std::string DescribeLocation(const Location& location) {
  std::string text = location.Brief();
  if (!location.module.empty()) text += (text.empty() ? "the module " : " in ") + location.module;
  if (!location.code.empty()) text += (text.empty() ? "" : ": ") + location.code;
  return text;
}

std::string InUnits(double bytes) {
  if (bytes < 1 << 10) return fmt::format("{:.0f} B", bytes);
  return bytes < 1 << 20 ? fmt::format("{:.1f} KB", bytes / (1 << 10))
                         : fmt::format("{:.1f} MB", bytes / (1 << 20));
}

Lines NarrateFate(RecordIndex& index, absl::Span<const OriginId> subjects, const Story& story) {
  Narrator narrator(index);
  const Item* item = index.InputAt(subjects.front());
  const OriginLog& log = index.record().origins;
  const std::string_view name = log[subjects.front()].node;
  if (item == nullptr) {
    narrator.Say("in another stage's input: {}", name);
  } else {
    narrator.Say("in the input{}: {}", PartOf(*item), Show(*item));
  }
  if (subjects.size() > 1) narrator.Say("  and {} more like it", subjects.size() - 1);
  const Story past = index.WhereFrom(subjects);
  if (subjects.size() == 1 && past.roots.size() == 1 && log[past.roots.front()].node == name) {
    const Location& location = index.record().location(log[past.roots.front()].location);
    if (location != Location()) narrator.Say("  at {}", DescribeLocation(location));
  } else {
    narrator.Say("  written as");
    narrator.SayRoots(past.roots);
  }
  if (item != nullptr) narrator.SayBorrowedLine(*item, past.roots);
  Story whole = story;  // An earlier run's steps come first.
  whole.steps = past.steps;
  std::ranges::copy_if(story.steps, std::back_inserter(whole.steps), [&](const Story::Step& step) {
    return std::ranges::count(past.steps, step.cause, &Story::Step::cause) == 0;
  });
  narrator.SaySteps(whole);
  narrator.SayResults(story);
  narrator.SayRefusals(story);
  const auto is_batching = [&](const Decision* refusal) {
    return index.Is(refusal->pass, Pass::Kind::kBatching);
  };
  const bool is_open = IsRoutine(index, whole) && !story.items.empty() &&
                       std::ranges::none_of(story.refusals, is_batching);
  if (item != nullptr && is_open && (item->is_call() || whole.steps.empty())) {
    narrator.Say("  {}: {}", whole.steps.empty() ? "unchanged" : "not batched",
                 index.WhyUntouched(*item));
  }
  return std::move(narrator.lines);
}

Lines NarrateDescent(RecordIndex& index, const Item& item, const Story& story) {
  Narrator narrator(index);
  narrator.Say("in the output{}: {}", PartOf(item), Show(item));
  narrator.Say("  comes from");
  narrator.SayRoots(story.roots);
  narrator.SayBorrowedLine(item, story.roots);
  narrator.SaySteps(story);
  narrator.SayRefusals(story);
  return std::move(narrator.lines);
}

Lines NarrateDecisions(RecordIndex& index, std::string_view pass,
                       absl::Span<const Decision* const> decisions) {
  Narrator narrator(index);
  const auto& passes = index.record().passes;
  const auto ran =
      std::ranges::find_if(passes, [&](const auto& each) { return each.first == pass; });
  narrator.Say("the pass {}{}{}", pass, ran->second.empty() ? "" : ": ", ran->second);
  if (decisions.empty()) narrator.Say("  ran, and found nothing that it applies to");
  std::map<std::pair<bool, std::string_view>, std::vector<const Decision*>> by_code;
  for (const Decision* each : decisions) by_code[{!each->applied, each->code}].push_back(each);
  for (const auto& [code, alike] : by_code) narrator.SayAlike(alike);
  return std::move(narrator.lines);
}

Lines NarrateSlice(RecordIndex& index, const Item& item, size_t slice) {
  const absl::Span<const OriginId> siblings = index.SlicesOf(item.origin);
  if (siblings.empty()) Fail("'{}' does not descend from a batch, so it has no slices", item.name);
  if (slice >= siblings.size()) Fail("'{}' has the slices 0 to {}", item.name, siblings.size() - 1);
  Narrator narrator(index);
  narrator.Say("slice {} of {} in the output{}: {}", slice, siblings.size(), PartOf(item),
               Show(item));
  narrator.Say("  comes from");
  narrator.SayRoots(index.WhereFrom({siblings[slice]}).roots);
  return std::move(narrator.lines);
}

}  // namespace graphopt
