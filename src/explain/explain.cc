#include "explain/explain.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "explain/narrate.h"
#include "explain/question.h"
#include "explain/record_files.h"
#include "ir/error.h"

namespace graphopt {
namespace {

using Fit = PathPattern::Fit;

// The modules and parameters that a pattern finds, and the nodes that they stand for.
struct Matches {
  std::set<std::string_view> modules, parameters;
  absl::flat_hash_set<OriginId> subjects;

  std::set<std::string_view> paths() const {
    std::set<std::string_view> all = modules;
    all.insert(parameters.begin(), parameters.end());
    return all;
  }
};

std::string Count(size_t count, std::string_view noun) {
  return count == 0 ? "" : fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

class Answerer {
 public:
  Answerer(const OptimizationRecord& record, const Registry& registry, const Question& question)
      : record_(record), log_(record.origins), index_(record, registry), question_(question) {
    std::ranges::transform(record.input, std::back_inserter(paths_), PathOf);
  }

  std::vector<Lines> Answer(Fit fit) && {
    AnswerForPasses(fit);
    if (fit == Fit::kWholeNames) AnswerForNode();
    AnswerForPlace(fit);
    for (const Item& item : record_.output) {
      if (item.name != question_.sliced_node) continue;
      // `heads[3]` may be a module, beside a node named `heads` that is no batch.
      if (!answers_.empty() && index_.SlicesOf(item.origin).size() <= question_.slice) continue;
      answers_.push_back(NarrateSlice(index_, item, question_.slice));
    }
    return std::move(answers_);
  }

 private:
  // For a pass, one of its rules, or a reason for declining.
  void AnswerForPasses(Fit fit) {
    const auto is_named = [&](std::string_view name) {
      if (fit == Fit::kWholeNames) return name == question_.text;
      return question_.pattern.FindIn(name, fit).has_value();
    };
    // A part of a name is more likely to mean the user's module than our pass.
    if (fit == Fit::kAnyPart && !Find(fit).subjects.empty()) return;
    const absl::flat_hash_set<const Decision*> standing(index_.refusals().begin(),
                                                        index_.refusals().end());
    const std::string rule = fmt::format("the rule '{}'", question_.text);
    for (const auto& [pass, summary] : record_.passes) {
      const bool is_whole_pass = is_named(pass);
      std::vector<const Decision*> decisions, moot;
      for (const Decision& each : record_.decisions) {
        if (each.pass != pass) continue;
        const bool names_rule =  // One about a loop names several.
            is_named(each.NamedRule()) || each.message.find(rule) != std::string::npos;
        if (is_whole_pass || is_named(each.code) || names_rule)
          (each.applied || standing.contains(&each) ? decisions : moot).push_back(&each);
      }
      if (decisions.empty()) decisions = std::move(moot);
      if (!decisions.empty() || (is_whole_pass && fit == Fit::kWholeNames))
        answers_.push_back(NarrateDecisions(index_, pass, decisions));
    }
  }

  void AnswerForNode() {
    std::vector<OriginId> subjects;
    for (const Item& item : record_.input) {
      if (item.name == question_.text) subjects.push_back(item.origin);
    }
    const bool is_output = std::ranges::count(record_.output, question_.text, &Item::name) > 0;
    for (const OriginId id : log_.ids()) {
      const bool is_named =
          log_[id].node == question_.text && !(is_output && log_[id].made_by != nullptr);
      if (subjects.empty() && is_named) subjects.push_back(id);
    }
    for (const OriginId id : subjects)
      answers_.push_back(NarrateFate(index_, {id}, index_.WhatBecameOf({id})));
    for (const Item& item : record_.output) {
      if (item.name != question_.text || std::ranges::count(subjects, item.origin) > 0) continue;
      answers_.push_back(NarrateDescent(index_, item, index_.WhereFrom({item.origin})));
    }
  }

  Matches Find(Fit fit) {
    Matches matches;
    absl::flat_hash_set<LocationId> places;
    for (uint32_t i = 0; i < record_.locations.size(); ++i) {
      const Location& location = record_.locations[i];
      const auto module = question_.pattern.FindIn(location.module, fit);
      if (module) matches.modules.insert(*module);
      if (module || question_.NamesLineOf(location)) places.insert({i});
    }
    for (const OriginId id : log_.ids()) {
      if (record_.IsRoot(id) && places.contains(log_[id].location)) matches.subjects.insert(id);
    }
    // A parameter stands for the calls that read it, unless its module does already.
    const Listing& items = record_.input;
    std::vector<bool> is_asked(items.size()), is_read(items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      const auto part = question_.pattern.FindIn(paths_[i], fit);
      is_asked[i] = part && !matches.modules.contains(*part) && items[i].name != question_.text;
      for (const uint32_t operand : items[i].operands) {
        if (!is_asked[operand] || !items[i].is_call()) continue;
        is_read[operand] = true;
        matches.subjects.insert(items[i].origin);
      }
    }
    for (size_t i = 0; i < items.size(); ++i) {
      if (!is_asked[i]) continue;
      matches.parameters.insert(paths_[i]);
      if (!is_read[i] || !IsRoutine(index_, index_.WhatBecameOf({items[i].origin})))
        matches.subjects.insert(items[i].origin);
    }
    return matches;
  }

  // Nodes of one op and line that fared alike get one answer.
  std::string KeyOf(OriginId id) {
    const Story story = index_.WhatBecameOf({id});
    const Item* item = index_.InputAt(id);
    std::string key = fmt::format("{} {} {}", item != nullptr ? item->op : "",
                                  record_.location(log_[id].location).Brief(),
                                  story.removed_by != nullptr ? story.removed_by->ToString() : "");
    for (const Story::Step& step : story.steps) key += " " + step.cause->ToString();
    for (const Decision* refusal : story.refusals) key += " " + refusal->code;
    return key;
  }

  void AnswerForPlace(Fit fit) {
    const Matches matches = Find(fit);
    if (matches.subjects.empty()) return;
    SayWhatMatches(matches, fit);
    absl::flat_hash_map<std::string, size_t> indices;
    std::vector<std::vector<OriginId>> groups;
    for (const OriginId id : log_.ids()) {
      if (!matches.subjects.contains(id)) continue;
      const auto [entry, is_new] = indices.try_emplace(KeyOf(id), groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second].push_back(id);
    }
    for (const auto& group : groups)
      answers_.push_back(NarrateFate(index_, group, index_.WhatBecameOf(group)));
  }

  void SayWhatMatches(const Matches& matches, Fit fit) {
    const std::set<std::string_view> paths = matches.paths();
    if (paths.empty()) return;
    Lines lines;
    if (paths.size() > 1 || *paths.begin() != question_.pattern.text()) {
      const bool has_both = !matches.modules.empty() && !matches.parameters.empty();
      lines.push_back(fmt::format("{} matches {}{}{}: {}", question_.text,
                                  Count(matches.modules.size(), "module"), has_both ? " and " : "",
                                  Count(matches.parameters.size(), "parameter"), FoldPaths(paths)));
    }
    if (fit == Fit::kWholeNames) {
      std::set<std::string_view> longer = Find(Fit::kAnyPart).modules;
      std::erase_if(longer, [&](std::string_view path) {
        return question_.pattern.FindIn(path, fit).has_value();
      });
      if (!longer.empty()) {
        lines.push_back(
            fmt::format("'*{}*' would also match {}", question_.pattern.text(), FoldPaths(longer)));
      }
    }
    if (!lines.empty()) answers_.push_back(std::move(lines));
  }

  const OptimizationRecord& record_;
  const OriginLog& log_;
  RecordIndex index_;
  const Question& question_;
  std::vector<std::string> paths_;  // For each item of the input.
  std::vector<Lines> answers_;
};

}  // namespace

std::string Explain(const std::filesystem::path& root, std::string_view what,
                    const Registry& registry) {
  if (what.empty()) Fail("name a node, a file:line, a module, a parameter, a pass or a rule");
  const Question question(what);
  const std::vector<std::filesystem::path> folders = FindFolders(root);
  std::vector<OptimizationRecord> records;
  std::ranges::transform(folders, std::back_inserter(records), LoadRecord);
  for (const Fit fit : {Fit::kWholeNames, Fit::kAnyPart}) {
    std::vector<std::string> paragraphs;
    for (size_t i = 0; i < folders.size(); ++i) {
      const std::vector<Lines> answers = Answerer(records[i], registry, question).Answer(fit);
      if (!answers.empty() && folders.size() > 1)
        paragraphs.push_back(fmt::format("== {}\n", folders[i].string()));
      for (const Lines& lines : answers)
        paragraphs.push_back(fmt::format("{}\n", fmt::join(lines, "\n")));
    }
    if (!paragraphs.empty()) return fmt::to_string(fmt::join(paragraphs, "\n"));
  }
  question.Refuse(records, registry);
}

}  // namespace graphopt
