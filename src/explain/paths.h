// The dotted names of modules and parameters: finding them by a part, and listing many briefly.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "explain/listing.h"

namespace graphopt {

// A weight's name in the model, such as "layers.3.q_proj.weight". Empty for any other item.
std::string PathOf(const Item& item);

// A part of a path as someone types it: `q_proj`, `layers.3`, `self.layers[3].mlp`, `layers.*.mlp`.
class PathPattern {
 public:
  enum class Fit : uint8_t {
    kWholeNames,  // Some neighbouring names of the path, exactly.
    kAnyPart,     // In either case, with `_` for `.`, but never a part of a number.
  };

  explicit PathPattern(std::string_view typed);

  // The path up to the end of the name in which the first match ends.
  std::optional<std::string_view> FindIn(std::string_view path, Fit fit) const;
  // The same, with `*` for each index.
  PathPattern WithAnyIndex() const;
  // Each run of as many names of the path as this has, which is what a typo may have meant.
  void AddRivals(std::string_view path, std::set<std::string>& rivals) const;

  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::vector<std::string> names_, pieces_;  // Between dots, and between stars.
};

// "layers.0-11.attention.{k_proj, q_proj}". Past a few such groups, the rest are counted.
std::string FoldPaths(const std::set<std::string_view>& paths);

}  // namespace graphopt
