// YAML files, as a tree that knows its lines. Aliases and `<<` are resolved.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/error.h"

namespace graphopt {

struct Yaml {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMapping };
  Kind kind = Kind::kNull;
  int line = 0;     // In a mapping, that of its key.
  std::string key;  // In a mapping.
  std::string scalar;
  std::vector<Yaml> children;

  // These throw Invalid for a node of another kind. Null is an empty list or mapping.
  const std::string& text() const;
  const std::vector<Yaml>& items() const;
  const std::vector<Yaml>& entries() const;
};

struct YamlFile {
  std::string name;
  Yaml root;  // A mapping, without `version` and the `x-` keys that only hold anchors.
  bool has_version = false;

  std::string PlaceOf(const Yaml& node) const { return fmt::format("{}:{}", name, node.line); }
  // Calls `visit` on each child, and prefixes a failure with the innermost place.
  template <class Visit>
  void ForEach(const std::vector<Yaml>& children, const Visit& visit) const {
    for (const Yaml& child : children) {
      try {
        visit(child);
      } catch (const Placed&) {
        throw;
      } catch (const Error& error) {
        throw Placed(fmt::format("{}: {}{}", PlaceOf(child),
                                 child.key.empty() ? "" : child.key + ": ", error.what()));
      }
    }
  }

 private:
  struct Placed : Invalid {
    using Invalid::Invalid;
  };
};

// Every format that is read this way has this version, which a file may leave out.
inline constexpr int kYamlVersion = 1;

// These throw Invalid, naming the line and the cause.
YamlFile ParseYaml(std::string_view text, std::string name);
// `source` is a path, or else the YAML itself. `role` is for the FileGuard.
YamlFile LoadYaml(const std::string& source, std::string_view role);
inline bool IsInlineYaml(std::string_view source) {
  return source.starts_with('{') || source.find('\n') != std::string_view::npos;
}

// Scalars, in the spellings of YAML 1.1 and 1.2. These throw Invalid.
bool ParseFlag(std::string_view text);
double ParseNumber(std::string_view text, bool may_be_negative = false);
int64_t ParseInteger(std::string_view text, bool may_be_negative = false);

// In quotes, if it needs them.
std::string QuoteYaml(const std::string& text);

}  // namespace graphopt
