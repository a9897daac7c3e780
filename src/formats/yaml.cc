#include "formats/yaml.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <yaml-cpp/emitter.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <sstream>

#include "formats/files.h"

namespace graphopt {
namespace {

using Kind = Yaml::Kind;

// Aliases of aliases grow exponentially.
constexpr size_t kMaxDepth = 32, kMaxNodes = 1 << 20;

std::string Describe(const Yaml& node) {
  constexpr std::array kKinds = {"nothing", "", "a list", "a mapping"};
  return node.kind == Kind::kScalar ? fmt::format("'{}'", node.scalar)
                                    : kKinds[static_cast<size_t>(node.kind)];
}

// yaml-cpp's own tree takes duplicate keys and cycles, and does not know `<<`.
class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(YamlFile& file) : file_(file) {}

  void OnDocumentStart(const YAML::Mark& mark) override {
    // At some stray characters the parser starts empty documents without end.
    if (mark.pos == std::exchange(document_start_, mark.pos))
      Reject(mark.line + 1, "unexpected character");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Open({Kind::kNull}, mark, anchor);
    Close();
  }
  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                const std::string& value) override {
    Open({.kind = Kind::kScalar, .scalar = value}, mark, anchor);
    Close();
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchored_.find(anchor);
    if (found == anchored_.end()) Reject(mark.line + 1, "the alias is inside its own anchor");
    nodes_ += found->second.second;
    Open(found->second.first, mark, YAML::NullAnchor);
    Close();
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    Open({Kind::kList}, mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    Open({Kind::kMapping}, mark, anchor);
  }
  void OnMapEnd() override {
    std::vector<Yaml>& children = open_.back().node.children;
    children = PairUp(std::move(children));
    Close();
  }

 private:
  struct Unfinished {
    Yaml node;
    YAML::anchor_t anchor;
    size_t nodes_before;
  };

  [[noreturn]] void Reject(int line, std::string_view cause) const {
    Fail("{}:{}: {}", file_.name, line, cause);
  }

  void Open(Yaml node, const YAML::Mark& mark, YAML::anchor_t anchor) {
    node.line = mark.line + 1;
    if (open_.size() == kMaxDepth)
      Reject(node.line, fmt::format("nested deeper than {} levels", kMaxDepth));
    if (nodes_ >= kMaxNodes) Reject(node.line, fmt::format("more than {} values", kMaxNodes));
    open_.push_back({std::move(node), anchor, nodes_++});
  }

  void Close() {
    auto [node, anchor, nodes_before] = std::move(open_.back());
    open_.pop_back();
    if (anchor != YAML::NullAnchor) anchored_[anchor] = {node, nodes_ - nodes_before};
    if (!open_.empty()) return open_.back().node.children.push_back(std::move(node));
    if (node.kind == Kind::kNull) return;
    if (file_.root.kind != Kind::kNull) Reject(node.line, "a second document; a file holds one");
    file_.root = std::move(node);
  }

  // Turns keys and values, in turns, into entries.
  std::vector<Yaml> PairUp(std::vector<Yaml> parts) const {
    std::vector<Yaml> entries, merged;
    std::map<std::string, int> lines;
    for (size_t i = 0; i + 1 < parts.size(); i += 2) {
      const Yaml& key = parts[i];
      Yaml& value = parts[i + 1];
      if (key.kind != Kind::kScalar) Reject(key.line, "expected a key, not " + Describe(key));
      if (const auto [first, is_new] = lines.emplace(key.scalar, key.line); !is_new) {
        Reject(key.line,
               fmt::format("duplicate key '{}', first on line {}", key.scalar, first->second));
      }
      value.key = key.scalar;
      value.line = key.line;
      if (value.key != "<<") {
        entries.push_back(std::move(value));
      } else {
        merged = value.kind == Kind::kList ? std::move(value.children) : std::vector{value};
      }
    }
    for (Yaml& source : merged) {
      if (source.kind != Kind::kMapping)
        Reject(source.line, "<< takes mappings, not " + Describe(source));
      for (Yaml& entry : source.children) {
        if (lines.emplace(entry.key, entry.line).second) entries.push_back(std::move(entry));
      }
    }
    return entries;
  }

  YamlFile& file_;
  std::vector<Unfinished> open_;
  std::map<YAML::anchor_t, std::pair<Yaml, size_t>> anchored_;  // With its count of nodes.
  size_t nodes_ = 0;
  int document_start_ = -1;
};

// yaml-cpp takes a lone CR for no line break, so a comment would swallow the rest of the file.
std::string WithLineFeeds(std::string_view text) {
  std::string bytes(text);
  const bool is_utf8 = bytes.find('\0') == std::string::npos;
  if (is_utf8) absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &bytes);
  return bytes;
}

// The parser's own words do not name the causes that an editor does not show.
std::string HintAtInvisible(std::string_view text) {
  constexpr auto kCauses = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"\n\t", "is indented with a tab"}, {":\u00a0", "has a no-break space after its colon"}});
  for (const auto& [sign, cause] : kCauses) {
    if (const size_t at = text.find(sign); at != std::string_view::npos) {
      return fmt::format("; line {} {}, where YAML needs plain spaces",
                         1 + std::ranges::count(text.substr(0, at + 1), '\n'), cause);
    }
  }
  return "";
}

}  // namespace

const std::string& Yaml::text() const {
  if (kind != Kind::kScalar) Fail("expected a value, not {}", Describe(*this));
  return scalar;
}

const std::vector<Yaml>& Yaml::items() const {
  if (kind != Kind::kList && kind != Kind::kNull) Fail("expected a list, not {}", Describe(*this));
  return children;
}

const std::vector<Yaml>& Yaml::entries() const {
  if (kind != Kind::kMapping && kind != Kind::kNull)
    Fail("expected lines of 'key: value', not {}", Describe(*this));
  return children;
}

YamlFile ParseYaml(std::string_view text, std::string name) {
  YamlFile file{std::move(name)};
  std::istringstream stream(WithLineFeeds(text));
  try {
    TreeBuilder builder(file);
    for (YAML::Parser parser(stream); parser.HandleNextDocument(builder);) {
    }
  } catch (const YAML::Exception& error) {
    Fail("{}:{}: bad YAML at column {}: {}{}", file.name, error.mark.line + 1,
         error.mark.column + 1, error.msg, HintAtInvisible(stream.view()));
  }
  At([&] { return file.PlaceOf(file.root); }, [&] { file.root.entries(); });
  file.ForEach(file.root.children, [&](const Yaml& entry) {
    if (entry.key != "version") return;
    if (ParseInteger(entry.text()) != kYamlVersion)
      Fail("this graphopt reads version {}, not {}", kYamlVersion, entry.text());
    file.has_version = true;
  });
  std::erase_if(file.root.children, [](const Yaml& entry) {
    return entry.key == "version" || entry.key.starts_with("x-");
  });
  return file;
}

YamlFile LoadYaml(const std::string& source, std::string_view role) {
  return IsInlineYaml(source) ? ParseYaml(source, "inline YAML")
                              : ParseYaml(ReadFile(source, role), source);
}

bool ParseFlag(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(std::string(text));
  bool flag = word == "on";
  if (word != "on" && word != "off" && !absl::SimpleAtob(word, &flag))
    Fail("expected true or false, not '{}'", text);
  return flag;
}

double ParseNumber(std::string_view text, bool may_be_negative) {
  std::string digits(text);
  if (!digits.starts_with('_')) std::erase(digits, '_');
  double number = 0;
  if (!absl::SimpleAtod(digits, &number) || !std::isfinite(number) ||
      (number < 0 && !may_be_negative)) {
    Fail("expected a number{}, not '{}'", may_be_negative ? "" : " that is not negative", text);
  }
  return number;
}

int64_t ParseInteger(std::string_view text, bool may_be_negative) {
  const double number = ParseNumber(text, may_be_negative);
  if (int64_t exact = 0; absl::SimpleAtoi(std::string(text), &exact)) return exact;
  if (number != std::trunc(number) || std::abs(number) > 0x1p53)
    Fail("expected an integer, not '{}'", text);
  return static_cast<int64_t>(number);
}

std::string QuoteYaml(const std::string& text) {
  YAML::Emitter emitter;
  emitter << text;
  return emitter.c_str();
}

}  // namespace graphopt
