#include "passes/quantize/selection.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "passes/saved/pair_editor.h"

namespace graphopt {
namespace {

// A pattern covers the modules that it names, and all that are inside those.
bool Covers(const std::string& pattern, const std::string& module) {
  return fnmatch(pattern.c_str(), module.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), module.c_str(), 0) == 0;
}

}  // namespace

std::vector<Option> SelectionOptions(std::string_view things, double size_in_mb) {
  return {
      {"size_in_mb", size_in_mb, fmt::format("Smaller {} stay as they are", things)},
      UndecidedOption(),
      {"include", "",
       fmt::format("If given, only these modules' {}: paths with * as a wildcard", things)},
      {"exclude", "", fmt::format("Modules whose {} stay as they are", things)},
  };
}

std::vector<std::string> ListOption(const PassContext& context, std::string_view name,
                                    std::string_view owner) {
  std::vector<std::string> items =
      absl::StrSplit(context.option<std::string>(name, owner), ',', absl::SkipWhitespace());
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

Selection::Selection(PassContext& context)
    : context_(context),
      included_(ListOption(context, "include")),
      excluded_(ListOption(context, "exclude")) {}

Outcome Selection::CheckSize(const Type& type) const {
  const double megabytes = context_.option<double>("size_in_mb");
  const double elements =
      std::min(std::ceil(megabytes * kMegabyte / ByteWidth(type.dtype)), 0x1p62);
  const Size threshold = static_cast<int64_t>(elements);
  if (type.bytes() > 0 && context_.IsAtMost(threshold, type.numel())) return {};
  if (ProveLessEqual(threshold, type.numel()) == Truth::kUnknown) {
    return Missed("size-undecided", "{} may have less than {} MB", ToString(type), megabytes);
  }
  return Missed("too-small", "it has {:.3g} MB, and size_in_mb is {}", type.bytes() / kMegabyte,
                megabytes);
}

Outcome Selection::CheckModules(const std::vector<LocationId>& places) const {
  const std::vector<Location>& locations = context_.module().locations;
  const auto applies = [&](const std::string& pattern) {
    return std::ranges::any_of(places, [&](LocationId place) {
      return place.index < locations.size() && Covers(pattern, locations[place.index].module);
    });
  };
  if (const auto found = std::ranges::find_if(excluded_, applies); found != excluded_.end()) {
    return Missed("excluded", "it belongs to '{}'", *found);
  }
  if (included_.empty() || std::ranges::any_of(included_, applies)) return {};
  return Missed("excluded", "it belongs to no module that is included");
}

void Selection::WarnOfUnmatchedPatterns() const {
  std::vector<std::string> patterns = included_;
  patterns.insert(patterns.end(), excluded_.begin(), excluded_.end());
  std::erase_if(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(context_.module().locations, [&](const Location& location) {
      return Covers(pattern, location.module);
    });
  });
  for (const std::string& pattern : patterns)
    context_.Warn(fmt::format("{}: no module matches '{}'", context_.pass().name, pattern));
}

}  // namespace graphopt
