#include "explain/explain.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "explain/narrate.h"
#include "explain/record_files.h"
#include "ir/error.h"

namespace graphopt {
namespace {

// What the user typed, read in every way that it can be.
class Question {
 public:
  explicit Question(std::string_view typed) : text(typed), file_(typed) {
    int64_t number = 0;
    const size_t colon = text.rfind(':'), bracket = text.rfind('[');
    if (colon != std::string::npos && absl::SimpleAtoi(text.substr(colon + 1), &number)) {
      file_.resize(colon);
      line_ = number;
    }
    if (bracket != std::string::npos && text.ends_with(']') &&
        absl::SimpleAtoi(text.substr(bracket + 1, text.size() - bracket - 2), &slice)) {
      sliced_node = text.substr(0, bracket);
    }
    file_ = std::filesystem::path(file_).lexically_normal().string();
    module_ = absl::StrReplaceAll(text.substr(text.starts_with("self.") ? 5 : 0),
                                  {{"[", "."}, {"]", ""}});
  }

  bool NamesFileOf(const Location& location) const {
    return !location.file.empty() &&
           (("/" + location.file).ends_with("/" + file_) || location.file == file_ ||
            file_.ends_with("/" + location.file));
  }
  bool Covers(const Location& location) const {
    if (NamesFileOf(location) && line_.value_or(location.line) == location.line) return true;
    const auto holds = [&](const std::string& path) {
      return (location.module + ".").starts_with(path + ".");
    };
    return !location.module.empty() && (holds(text) || holds(module_));
  }

  std::string text, sliced_node;
  size_t slice = 0;

 private:
  std::string file_, module_;
  std::optional<int64_t> line_;
};

class Answerer {
 public:
  Answerer(const OptimizationRecord& record, const Registry& registry, const Question& question)
      : record_(record), log_(record.origins), index_(record, registry), question_(question) {}

  std::vector<Lines> Answer() && {
    AnswerForNode();
    AnswerForPlace();
    for (const Item& item : record_.output) {
      if (item.name != question_.sliced_node) continue;
      // `heads[3]` may be a module, beside a node named `heads` that is no batch.
      if (!answers_.empty() && index_.SlicesOf(item.origin).size() <= question_.slice) continue;
      answers_.push_back(NarrateSlice(index_, item, question_.slice));
    }
    return std::move(answers_);
  }

 private:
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

  void AnswerForPlace() {
    absl::flat_hash_map<std::string, size_t> indices;
    std::vector<std::vector<OriginId>> groups;
    for (const OriginId id : log_.ids()) {
      if (!record_.IsRoot(id) || !question_.Covers(record_.location(log_[id].location))) continue;
      const auto [entry, is_new] = indices.try_emplace(KeyOf(id), groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second].push_back(id);
    }
    for (const auto& group : groups)
      answers_.push_back(NarrateFate(index_, group, index_.WhatBecameOf(group)));
  }

  const OptimizationRecord& record_;
  const OriginLog& log_;
  RecordIndex index_;
  const Question& question_;
  std::vector<Lines> answers_;
};

// What could have been asked instead.
class Hints {
 public:
  void Collect(const OptimizationRecord& record, const Question& question) {
    for (const Listing* listing : {&record.input, &record.output}) {
      for (const Item& item : *listing) names_.insert(item.name);
    }
    for (const Location& location : record.locations) {
      if (question.NamesFileOf(location)) lines_.insert(location.line);
      names_.insert({location.module, location.Brief()});
    }
    names_.erase("");
  }

  [[noreturn]] void Refuse(const Question& question) const {
    if (!lines_.empty()) {
      Fail("no node comes from {}; the lines of that file that have nodes are {}", question.text,
           fmt::join(lines_, ", "));
    }
    const std::string hint = Suggest(question.text, {names_.begin(), names_.end()});
    Fail("'{}' is no node, file:line or module path of these graphs{}", question.text,
         hint.ends_with('?') ? hint : "");
  }

 private:
  std::set<std::string> names_;
  std::set<int64_t> lines_;
};

}  // namespace

std::string Explain(const std::filesystem::path& root, std::string_view what,
                    const Registry& registry) {
  if (what.empty()) Fail("name a node, a file:line or a module path");
  const Question question(what);
  const std::vector<std::filesystem::path> folders = FindFolders(root);
  std::vector<std::string> paragraphs;
  Hints hints;
  for (const std::filesystem::path& folder : folders) {
    const OptimizationRecord record = LoadRecord(folder);
    const std::vector<Lines> answers = Answerer(record, registry, question).Answer();
    if (answers.empty()) hints.Collect(record, question);
    if (!answers.empty() && folders.size() > 1)
      paragraphs.push_back(fmt::format("== {}\n", folder.string()));
    for (const Lines& lines : answers)
      paragraphs.push_back(fmt::format("{}\n", fmt::join(lines, "\n")));
  }
  if (paragraphs.empty()) hints.Refuse(question);
  return fmt::to_string(fmt::join(paragraphs, "\n"));
}

}  // namespace graphopt
