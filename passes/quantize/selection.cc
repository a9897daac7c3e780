#include "passes/quantize/selection.h"

#include <algorithm>
#include <cmath>

#include "rewrite/pair_editor.h"

namespace graphopt {

std::vector<Option> SelectionOptions(std::string_view things, double size_in_mb) {
  return {
      {"size_in_mb", size_in_mb, fmt::format("Smaller {} stay as they are", things)},
      UndecidedOption(),
      {"include", "",
       fmt::format("If given, only these modules' {}: paths with * as a wildcard", things)},
      {"exclude", "", fmt::format("Modules whose {} stay as they are", things)},
  };
}

Selection::Selection(PassContext& context)
    : context_(context),
      included_(context.list_option("include")),
      excluded_(context.list_option("exclude")) {}

Outcome Selection::CheckSize(const Type& type) const {
  const double megabytes = context_.option<double>("size_in_mb");
  const double elements =
      std::min(std::ceil(megabytes * kMegabyte / ByteWidth(type.dtype)), 0x1p62);
  const Size threshold = static_cast<int64_t>(elements);
  if (type.bytes() > 0 && context_.IsAtMost(threshold, type.numel())) return {};
  if (ProveLessEqual(threshold, type.numel()) == Truth::kUnknown) {
    return Missed(kSizeUndecided, "{} may have less than {} MB", ToString(type), megabytes);
  }
  return Missed(kTooSmall, "it has {:.3g} MB, and size_in_mb is {}", type.bytes() / kMegabyte,
                megabytes);
}

Outcome Selection::CheckModules(const std::vector<LocationId>& places) const {
  const std::vector<Location>& locations = context_.module().locations;
  const auto applies = [&](const std::string& pattern) {
    return std::ranges::any_of(places, [&](LocationId place) {
      return place.index < locations.size() && MatchesPath(pattern, locations[place.index].module);
    });
  };
  if (const auto found = std::ranges::find_if(excluded_, applies); found != excluded_.end()) {
    return Missed(kExcluded, "it belongs to '{}'", *found);
  }
  if (included_.empty() || std::ranges::any_of(included_, applies)) return {};
  return Missed(kExcluded, "it belongs to no module that is included");
}

void Selection::WarnOfUnmatchedPatterns() const {
  std::vector<std::string> patterns = included_;
  patterns.insert(patterns.end(), excluded_.begin(), excluded_.end());
  std::erase_if(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(context_.module().locations, [&](const Location& location) {
      return MatchesPath(pattern, location.module);
    });
  });
  for (const std::string& pattern : patterns)
    context_.Warn(fmt::format("{}: no module matches '{}'", context_.pass().name, pattern));
}

}  // namespace graphopt
