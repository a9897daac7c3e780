#include "explain/question.h"

#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "ir/error.h"

namespace graphopt {

Question::Question(std::string_view typed) : text(typed), pattern(typed), file_(typed) {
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
}

bool Question::NamesFileOf(const Location& location) const {
  return !location.file.empty() && (("/" + location.file).ends_with("/" + file_) ||
                                    location.file == file_ || file_.ends_with("/" + location.file));
}

bool Question::NamesLineOf(const Location& location) const {
  return NamesFileOf(location) && line_.value_or(location.line) == location.line;
}

void Question::Refuse(absl::Span<const OptimizationRecord> records,
                      const Registry& registry) const {
  std::set<int64_t> lines;
  std::set<std::string> paths, names;
  for (const OptimizationRecord& record : records) {
    for (const Location& location : record.locations) {
      if (NamesFileOf(location)) lines.insert(location.line);
      paths.insert(location.module);
      names.insert(location.Brief());
    }
    for (const Item& item : record.input) paths.insert(PathOf(item));
    for (const Listing* listing : {&record.input, &record.output}) {
      for (const Item& item : *listing) names.insert(item.name);
    }
    for (const Decision& decision : record.decisions)
      names.insert({decision.pass, decision.code, std::string(decision.NamedRule())});
  }
  if (!lines.empty()) {
    Fail("no node comes from {}; the lines of that file that have nodes are {}", text,
         fmt::join(lines, ", "));
  }
  const auto pass = std::ranges::find(registry.passes, text, &Pass::name);
  if (pass != registry.passes.end()) {
    Fail("the pass {} did not run on these graphs{}", text,
         pass->is_opt_in ? "; it is off by default" : "");
  }
  std::set<std::string_view> siblings;
  const PathPattern any_index = pattern.WithAnyIndex();
  for (const std::string& path : paths) {
    pattern.AddRivals(path, names);
    if (const auto found = any_index.FindIn(path, PathPattern::Fit::kWholeNames))
      siblings.insert(*found);
  }
  names.erase("");
  std::string hint = Suggest(text, {names.begin(), names.end()});
  if (!hint.ends_with('?')) hint.clear();
  if (!siblings.empty() && any_index.text() != "*") hint = "; they have " + FoldPaths(siblings);
  Fail("'{}' is no node, file:line, module, parameter, pass or rule of these graphs{}", text, hint);
}

}  // namespace graphopt
