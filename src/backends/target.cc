// Target files: docs/targets.md.
#include "backends/target.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <mutex>
#include <variant>

#include "backends/folder.h"
#include "formats/yaml.h"

namespace graphopt {
namespace {

struct BuiltIn {
  std::string_view name, text;
};
constexpr auto kBuiltIn = std::to_array<BuiltIn>({
#include "built_in_targets.inc"
#include "ir/error.h"
});

constexpr std::array<std::string_view, 3> kEvidenceNames = {"measured", "published", "assumed"};

struct Figure {
  std::string_view key;
  std::variant<double Target::*, int64_t Target::*, bool Target::*> member;
  bool is_required = false;  // And above zero. The others default as in Target.
  std::string_view feature;
};

constexpr auto kFigures = std::to_array<Figure>({
    {"shared_memory_bytes", &Target::shared_memory_bytes},
    {"max_warps", &Target::max_warps},
    {"multiplies_fp8", &Target::multiplies_fp8, false, "FP8 matmuls"},
    {"multiplies_mxfp8", &Target::multiplies_mxfp8, false, "MXFP8 matmuls"},
    {"multiplies_asynchronously", &Target::multiplies_asynchronously},
    {"has_fused_attention", &Target::has_fused_attention},
    {"has_tma", &Target::has_tma, false, "tensor memory accelerator"},
    {"gathers", &Target::gathers, false, "TMA gather"},
    {"gathers_to_cluster", &Target::gathers_to_cluster, false, "TMA gather into a cluster"},
    {"scatters", &Target::scatters, false, "TMA scatter"},
    {"call_seconds", &Target::call_seconds, true},
    {"view_seconds", &Target::view_seconds, true},
    {"item_seconds", &Target::item_seconds},
    {"cache_bytes", &Target::cache_bytes, true},
    {"cache_bytes_per_second", &Target::cache_bytes_per_second, true},
    {"memory_bytes_per_second", &Target::memory_bytes_per_second, true},
    {"flops_per_second", &Target::flops_per_second, true},
    {"float32_flops_per_second", &Target::float32_flops_per_second},
    {"tf32_flops_per_second", &Target::tf32_flops_per_second},
    {"row_seconds", &Target::row_seconds},
    {"matrix_seconds", &Target::matrix_seconds},
    {"plain_loop_terms", &Target::plain_loop_terms},
    {"plain_term_seconds", &Target::plain_term_seconds},
    {"tall_rows", &Target::tall_rows, true},
    {"narrow_columns", &Target::narrow_columns, true},
});

void Assign(double& figure, std::string_view text) { figure = ParseNumber(text); }
void Assign(int64_t& figure, std::string_view text) { figure = ParseInteger(text); }
void Assign(bool& figure, std::string_view text) { figure = ParseFlag(text); }

// YAML 1.1 reads an exponent as a number only after a point.
std::string Spell(double figure) {
  std::string text = fmt::to_string(figure);
  const size_t exponent = text.find('e');
  if (exponent != std::string::npos && text.find('.') == std::string::npos)
    text.insert(exponent, ".0");
  return text;
}
std::string Spell(auto figure) { return fmt::to_string(figure); }

const Figure& FindFigure(const std::string& key) {
  const auto* found = std::ranges::find(kFigures, key, &Figure::key);
  if (found != kFigures.end()) return *found;
  std::vector<std::string> keys;
  for (const Figure& figure : kFigures) keys.emplace_back(figure.key);
  Fail("unknown figure{}", Suggest(key, keys));
}

[[noreturn]] void RejectName(std::string_view name, const std::vector<std::string>& known) {
  Fail("unknown target '{}'{}", name, Suggest(name, known));
}

std::shared_ptr<const Target> BuiltInNamed(std::string_view name);

// What is taken from another machine is no longer measured or published.
Target Inherit(const std::string& name) {
  Target target = *BuiltInNamed(name);
  for (auto& [key, evidence] : target.evidence) evidence = Evidence::kAssumed;
  return target;
}

Target ReadTarget(const YamlFile& file) {
  Target target;
  file.ForEach(file.root.children, [&](const Yaml& entry) {
    if (entry.key == "base") target = Inherit(entry.text());
  });
  target.name = std::filesystem::path(file.name).stem();
  target.summary.clear();

  std::map<std::string_view, int> lines;
  const auto read_figure = [&](const Yaml& entry, Evidence evidence) {
    const Figure& figure = FindFigure(entry.key);
    if (const auto [first, is_new] = lines.emplace(figure.key, entry.line); !is_new)
      Fail("duplicate key, first on line {}", first->second);
    std::visit([&](auto member) { Assign(target.*member, entry.text()); }, figure.member);
    if (figure.is_required && ParseNumber(entry.text()) == 0) Fail("expected a number above zero");
    target.evidence[figure.key] = evidence;
  };
  file.ForEach(file.root.children, [&](const Yaml& entry) {
    const auto* evidence = std::ranges::find(kEvidenceNames, entry.key);
    if (evidence != kEvidenceNames.end()) {
      file.ForEach(entry.entries(), [&](const Yaml& figure) {
        read_figure(figure, Evidence(evidence - kEvidenceNames.begin()));
      });
    } else if (entry.key == "name" || entry.key == "summary") {
      (entry.key == "name" ? target.name : target.summary) = entry.text();
    } else if (std::ranges::count(kFigures, entry.key, &Figure::key) > 0) {
      Fail("a figure goes under 'measured', 'published' or 'assumed'");
    } else if (entry.key != "base") {
      Fail("unknown key{}", Suggest(entry.key, {"version", "name", "summary", "base", "measured",
                                                "published", "assumed"}));
    }
  });
  // Where a file does not say, a GPU that may need the larger buffers is taken to.
  if (!target.evidence.contains("multiplies_asynchronously"))
    target.multiplies_asynchronously = target.has_tma;
  for (const Figure& figure : kFigures) {
    if (target.evidence.emplace(figure.key, Evidence::kAssumed).second && figure.is_required)
      Fail("{}: '{}' is missing; give it, or a 'base' to take it from", file.name, figure.key);
  }
  return target;
}

// Each is parsed when it is first needed.
std::shared_ptr<const Target> BuiltInNamed(std::string_view name) {
  struct Slot {
    std::once_flag once;
    std::shared_ptr<const Target> target;
  };
  static auto* const kSlots = new std::array<Slot, kBuiltIn.size()>;
  const auto* found = std::ranges::find(kBuiltIn, name, &BuiltIn::name);
  if (found == kBuiltIn.end()) RejectName(name, BuiltInTargetNames());
  Slot& slot = (*kSlots)[found - kBuiltIn.begin()];
  std::call_once(slot.once, [&] {
    slot.target = std::make_shared<Target>(ReadTarget(ParseYaml(found->text, std::string(name))));
  });
  return slot.target;
}

}  // namespace

std::vector<std::string> BuiltInTargetNames() {
  std::vector<std::string> names;
  for (const BuiltIn& each : kBuiltIn) names.emplace_back(each.name);
  return names;
}

std::shared_ptr<const Target> LoadTarget(const std::string& source, const std::string& folder) {
  if (!IsTargetName(source))
    return std::make_shared<Target>(ReadTarget(LoadYaml(source, "a target")));
  const std::map<std::string, std::string> files = TargetFilesIn(folder);
  if (files.contains(source)) return LoadTarget(files.at(source));
  std::vector<std::string> names = BuiltInTargetNames();
  if (std::ranges::count(names, source) > 0) return BuiltInNamed(source);
  for (const auto& [name, path] : files) names.push_back(name);
  RejectName(source, names);
}

std::string PrintTarget(const Target& target) {
  std::string text = fmt::format("version: {}\nname: {}\nsummary: {}\n", kYamlVersion,
                                 QuoteYaml(target.name), QuoteYaml(target.summary));
  for (size_t i = 0; i < kEvidenceNames.size(); ++i) {
    std::string lines;
    for (const Figure& figure : kFigures) {
      if (target.evidence.at(figure.key) != Evidence(i)) continue;
      const auto spell = [&](auto member) { return Spell(target.*member); };
      lines += fmt::format("  {}: {}\n", figure.key, std::visit(spell, figure.member));
    }
    if (!lines.empty()) text += fmt::format("{}:\n{}", kEvidenceNames[i], lines);
  }
  return text;
}

std::optional<std::string> Lacking(const Target& target, bool Target::* feature) {
  if (target.*feature) return std::nullopt;
  const Figure& figure =
      *std::ranges::find(kFigures, decltype(Figure::member)(feature), &Figure::member);
  return fmt::format("target {} has no {} ({}: false)", target.name, figure.feature, figure.key);
}

}  // namespace graphopt
