#include "explain/paths.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace graphopt {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kGroupsShown = 3, kChoicesShown = 6;

Names Split(std::string_view text, char separator) {
  Names parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::optional<int64_t> IndexIn(const std::string& name) {
  int64_t index = 0;
  const bool is_index = absl::SimpleAtoi(name, &index) && name == std::to_string(index);
  return is_index && index >= 0 ? std::optional(index) : std::nullopt;
}

std::string Loosen(std::string_view text) {
  std::string loose = absl::AsciiStrToLower(std::string(text));
  std::ranges::replace(loose, '.', '_');
  return loose;
}

// Where `piece` first ends from `from` on, so that layer 1 is not found in layer 10.
size_t FindEnd(std::string_view text, std::string_view piece, size_t from) {
  const auto splits_number = [&](size_t at) {
    return !piece.empty() && at > 0 && at < text.size() && absl::ascii_isdigit(text[at - 1]) &&
           absl::ascii_isdigit(text[at]);
  };
  for (size_t at = text.find(piece, from); at != std::string::npos; at = text.find(piece, at + 1)) {
    if (!splits_number(at) && !splits_number(at + piece.size())) return at + piece.size();
  }
  return std::string::npos;
}

std::string OneOf(Names choices) {
  if (choices.size() == 1) return choices.front();
  if (choices.size() > kChoicesShown) {
    choices[kChoicesShown - 1] = fmt::format("{} more", choices.size() - kChoicesShown + 1);
    choices.resize(kChoicesShown);
  }
  return fmt::format("{{{}}}", fmt::join(choices, ", "));
}

std::string InRanges(const std::set<int64_t>& indices) {
  Names ranges;
  for (const int64_t first : indices) {
    if (indices.contains(first - 1)) continue;
    int64_t last = first;
    while (last < INT64_MAX && indices.contains(last + 1)) ++last;
    ranges.push_back(last == first ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  return OneOf(std::move(ranges));
}

// Joins the paths that differ only in an index at this depth.
std::set<Names> FoldIndices(const std::set<Names>& paths, size_t depth) {
  std::set<Names> folded;
  std::map<Names, std::set<int64_t>> families;
  for (Names path : paths) {
    const std::optional<int64_t> index = depth < path.size() ? IndexIn(path[depth]) : std::nullopt;
    if (index) {
      path[depth].clear();
      families[std::move(path)].insert(*index);
    } else {
      folded.insert(std::move(path));
    }
  }
  for (const auto& [family, indices] : families) {
    Names path = family;
    path[depth] = InRanges(indices);
    folded.insert(std::move(path));
  }
  return folded;
}

}  // namespace

std::string PathOf(const Item& item) {
  if (item.kind != Item::Kind::kWeight) return "";
  if (!item.target.empty()) return item.target;
  // Dynamo spells a weight as l_self_modules_layers_modules_3_parameters_weight_.
  std::string path = absl::StrReplaceAll(
      item.name, {{"_modules_", "."}, {"_parameters_", "."}, {"_buffers_", "."}});
  if (path == item.name || !path.ends_with('_')) return item.name;
  path.pop_back();
  return path.substr(path.find('.') + 1);
}

PathPattern::PathPattern(std::string_view typed)
    : text_(absl::StrReplaceAll(std::string(typed.substr(typed.starts_with("self.") ? 5 : 0)),
                                {{"[", "."}, {"]", ""}, {"'", ""}, {"\"", ""}})),
      names_(Split(text_, '.')),
      pieces_(Split(Loosen(text_), '*')) {}

std::optional<std::string_view> PathPattern::FindIn(std::string_view path, Fit fit) const {
  if (path.empty() || text_.empty()) return std::nullopt;
  if (fit == Fit::kAnyPart) {
    const std::string loose = Loosen(path);
    size_t end = 0;
    for (const std::string& piece : pieces_) end = FindEnd(loose, piece, end);
    if (end == std::string::npos) return std::nullopt;
    return path.substr(0, path.find('.', end));
  }
  const Names names = Split(path, '.');
  const auto found = std::ranges::search(names, names_, [](const auto& name, const auto& typed) {
    return typed == "*" || typed == name;
  });
  if (found.empty()) return std::nullopt;
  size_t length = 0;
  for (auto name = names.begin(); name != found.end(); ++name) length += name->size() + 1;
  return path.substr(0, length - 1);
}

PathPattern PathPattern::WithAnyIndex() const {
  Names names = names_;
  for (std::string& name : names) {
    if (IndexIn(name)) name = '*';
  }
  return PathPattern(fmt::to_string(fmt::join(names, ".")));
}

void PathPattern::AddRivals(std::string_view path, std::set<std::string>& rivals) const {
  const Names names = Split(path, '.');
  for (size_t first = 0; first + names_.size() <= names.size(); ++first) {
    const auto run = absl::MakeConstSpan(names).subspan(first, names_.size());
    rivals.insert(fmt::to_string(fmt::join(run, ".")));
  }
}

std::string FoldPaths(const std::set<std::string_view>& paths) {
  std::set<Names> folded;
  size_t depth = 0;
  for (const std::string_view path : paths)
    depth = std::max(depth, folded.insert(Split(path, '.')).first->size());
  while (depth-- > 0) folded = FoldIndices(folded, depth);
  std::map<Names, Names> children;
  for (const Names& path : folded) children[{path.begin(), path.end() - 1}].push_back(path.back());
  Names groups;
  for (const auto& [parent, names] : children | std::views::take(kGroupsShown))
    groups.push_back(
        fmt::format("{}{}{}", fmt::join(parent, "."), parent.empty() ? "" : ".", OneOf(names)));
  return fmt::format("{}{}", fmt::join(groups, ", "),
                     children.size() > kGroupsShown ? " and others" : "");
}

}  // namespace graphopt
