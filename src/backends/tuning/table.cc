#include "backends/tuning/table.h"

#include <algorithm>
#include <filesystem>

#include "formats/files.h"
#include "formats/yaml.h"

namespace graphopt {
namespace {

int64_t ReadPositive(const Yaml& node, int64_t most) {
  const int64_t number = ParseInteger(node.text());
  if (number < 1 || number > most) Fail("expected 1 to {}, not {}", most, node.text());
  return number;
}

void ReadField(const Yaml& field, MatmulEntry& entry) {
  std::vector<std::string> keys = {"op", "dtype", "template_id"};
  if (field.key == "op") {
    entry.matmul.op = MatmulOp(ParseChoice("op", field.text(), kMatmulOpNames));
  } else if (field.key == "dtype") {
    entry.matmul.dtype = ParseDType(field.text());
  } else if (field.key == "template_id") {
    entry.tiles.template_id = kTemplates[ParseChoice("template", field.text(), kTemplates)];
  }
  for (const auto& [key, size] : kMatmulSizes) {
    if (keys.emplace_back(key) == field.key) entry.matmul.*size = ReadPositive(field, 1LL << 48);
  }
  for (const auto& [key, parameter] : kTileParameters) {
    if (keys.emplace_back(key) == field.key)
      entry.tiles.*parameter = ReadPositive(field, kMaxTileParameter);
  }
  if (std::ranges::count(keys, field.key) == 0) Fail("unknown key{}", Suggest(field.key, keys));
}

MatmulEntry ReadEntry(const YamlFile& file, const Yaml& item) {
  MatmulEntry entry{.place = file.PlaceOf(item)};
  file.ForEach(item.entries(), [&](const Yaml& field) { ReadField(field, entry); });
  if (std::ranges::count(item.children, "op", &Yaml::key) == 0) Fail("the entry has no 'op'");
  if (entry.matmul.batch > 0 && entry.matmul.op != MatmulOp::kBmm) Fail("only bmm has a 'batch'");
  return entry;
}

TuningTable ReadTable(const YamlFile& file) {
  TuningTable table;
  file.ForEach(file.root.children, [&](const Yaml& section) {
    if (section.key == "decisions") {
      file.ForEach(section.entries(), [&](const Yaml& entry) {
        table.decisions[entry.key] = ParsePolicy(entry.text());
      });
    } else if (section.key == "otherwise") {
      table.otherwise = ParsePolicy(section.text());
    } else if (section.key == "matmuls") {
      file.ForEach(section.items(),
                   [&](const Yaml& item) { table.matmuls.push_back(ReadEntry(file, item)); });
    } else {
      Fail("unknown key{}", Suggest(section.key, {"version", "decisions", "otherwise", "matmuls"}));
    }
  });
  return table;
}

// How many of its parts the pattern gives, or -1 if one of them differs.
int Closeness(const Matmul& pattern, const Matmul& matmul) {
  if (pattern.op != matmul.op || (pattern.dtype && pattern.dtype != matmul.dtype)) return -1;
  int given = pattern.dtype ? 1 : 0;
  for (const auto& [key, size] : kMatmulSizes) {
    if (pattern.*size == 0) continue;
    if (pattern.*size != matmul.*size) return -1;
    ++given;
  }
  return given;
}

std::string PrintDecisions(const Decisions& decisions, std::string_view indent = "  ",
                           std::string_view newline = "\n") {
  std::string text;
  for (const auto& [name, policy] : decisions) {
    text += fmt::format("{}{}: {}{}", indent, QuoteYaml(name),
                        kPolicyNames[static_cast<size_t>(policy)], newline);
  }
  return text;
}

// Puts the lines at the start of the section `decisions`, as they go in YAML's block style.
std::string WithLines(std::string text, const YamlFile& file, const Decisions& decisions) {
  const std::string newline = text.find("\r\n") != std::string::npos ? "\r\n" : "\n";
  if (!text.ends_with('\n')) text += newline;
  if (!file.has_version) text += fmt::format("version: {}{}", kYamlVersion, newline);
  const auto section = std::ranges::find(file.root.children, "decisions", &Yaml::key);
  if (section == file.root.children.end())
    return text + "decisions:" + newline + PrintDecisions(decisions, "  ", newline);
  const auto start_of = [&](int line) {
    size_t start = 0;
    while (--line > 0) start = text.find('\n', start) + 1;
    return start;
  };
  const size_t first = start_of(section->children.empty() ? 0 : section->children.front().line);
  const std::string indent = text.substr(first, text.find_first_not_of(' ', first) - first);
  return text.insert(start_of(section->line + 1),
                     PrintDecisions(decisions, indent.empty() ? "  " : indent, newline));
}

bool Means(const std::string& text, const std::string& printed) {
  try {
    return PrintTable(ReadTable(ParseYaml(text, ""))) == printed;
  } catch (const Invalid&) {
    return false;
  }
}

}  // namespace

std::vector<const MatmulEntry*> TuningTable::EntriesFor(const Matmul& matmul) const {
  std::vector<const MatmulEntry*> entries;
  int best = 0;
  for (const MatmulEntry& entry : matmuls) {
    const int closeness = Closeness(entry.matmul, matmul);
    if (closeness > best) entries.clear();
    if (closeness >= best) entries.push_back(&entry);
    best = std::max(best, closeness);
  }
  return entries;
}

Policy ParsePolicy(std::string_view text) {
  return Policy(ParseChoice("policy", text, kPolicyNames));
}

TuningTable LoadTable(const std::string& source) { return ReadTable(LoadYaml(source, kTableFile)); }

std::string PrintTable(const TuningTable& table) {
  std::string text = fmt::format("version: {}\n", kYamlVersion);
  if (table.otherwise != Policy::kEstimate)
    text += fmt::format("otherwise: {}\n", kPolicyNames[static_cast<size_t>(table.otherwise)]);
  if (!table.decisions.empty()) text += "decisions:\n" + PrintDecisions(table.decisions);
  if (!table.matmuls.empty()) text += "matmuls:\n";
  for (const MatmulEntry& entry : table.matmuls) {
    const std::string tiles = ToString(entry.tiles);
    text +=
        fmt::format("  - {{{}{}{}}}\n", ToString(entry.matmul), tiles.empty() ? "" : ", ", tiles);
  }
  return text;
}

void AddDecisions(const std::string& path, Decisions decisions) {
  FileGuard::WillWrite(path, kTableFile);
  FileGuard::WillWrite(path + ".old", "the table's backup");
  std::error_code ignored;
  const std::string old = std::filesystem::exists(path, ignored) ? ReadFile(path, kTableFile) : "";
  const YamlFile file = ParseYaml(old, path);
  TuningTable table = ReadTable(file);
  std::erase_if(decisions, [&](const auto& each) { return table.decisions.contains(each.first); });
  if (decisions.empty() && !old.empty()) return;
  table.decisions.insert(decisions.begin(), decisions.end());
  const std::string printed = PrintTable(table);
  if (old.empty()) return ReplaceFile(path, printed);
  const std::string edited = WithLines(old, file, decisions);
  if (Means(edited, printed)) return ReplaceFile(path, edited);
  // Lines cannot go into flow style or UTF-16. Writing it anew drops comments, so a copy stays.
  if (old.find('#') != std::string::npos) ReplaceFile(path + ".old", old);
  ReplaceFile(path, printed);
}

}  // namespace graphopt
