#include "pipeline/configuration.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "formats/yaml.h"

namespace graphopt {
namespace {

// Gives each leaf its dotted key.
void Flatten(const Yaml& mapping, const std::string& prefix, std::vector<Yaml>& leaves) {
  for (const Yaml& entry : mapping.children) {
    if (entry.kind == Yaml::Kind::kMapping && !entry.children.empty()) {
      Flatten(entry, prefix + entry.key + ".", leaves);
    } else {
      leaves.emplace_back(entry).key.insert(0, prefix);
    }
  }
}

std::string SpellLeaf(const Yaml& leaf, const Option& option, bool is_pass) {
  if (is_pass && (leaf.kind == Yaml::Kind::kNull || leaf.kind == Yaml::Kind::kMapping)) {
    return "true";  // Naming a pass switches it on.
  }
  if (leaf.kind != Yaml::Kind::kList || !std::holds_alternative<std::string>(option.fallback))
    return At([&] { return fmt::format("option '{}'", leaf.key); }, [&] { return leaf.text(); });
  std::vector<std::string> items;
  std::ranges::transform(leaf.children, std::back_inserter(items), &Yaml::text);
  return option.is_list ? JoinList(items) : fmt::to_string(fmt::join(items, ","));
}

// A relative path starts from `folder`, so that it stays the same file if the process moves.
std::string Locate(const Option& option, const std::string& value,
                   const std::filesystem::path& folder) {
  if (option.is_path == nullptr || value.empty()) return value;
  std::vector<std::string> items = option.is_list ? SplitList(value) : std::vector{value};
  for (std::string& item : items) {
    if (option.is_path(item)) item = std::filesystem::absolute(folder / item).string();
  }
  return option.is_list ? JoinList(items) : items.front();
}

}  // namespace

Configuration::Configuration(const Registry& registry) : registry_(registry) {
  for (const Option& option : GlobalOptions()) settings_.Declare(option.name, option);
  for (const Pass& pass : registry.passes) {
    settings_.Declare(pass.name, {.fallback = !pass.is_opt_in});
    for (const Option& option : pass.options)
      settings_.Declare(pass.name + "." + option.name, option);
  }
}

void Configuration::ReadEnvironment() {
  if (const char* path = std::getenv("GRAPHOPT_CONFIG"); path != nullptr && *path != '\0')
    At([] { return "GRAPHOPT_CONFIG"; }, [&] { Read(path); });
  const char* options = std::getenv("GRAPHOPT_OPTIONS");
  for (const auto each : absl::StrSplit(options != nullptr ? options : "",
                                        absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty())) {
    Assign(std::string(each), "GRAPHOPT_OPTIONS");
  }
}

void Configuration::Set(const std::string& key, const std::string& value, std::string_view source) {
  if (key == "config") return Read(value);
  const std::string located = Locate(settings_.DeclarationOf(key), value, {});
  settings_.Set(key, located, source);
  assignments_.emplace_back(key, located);
  const std::string pass = key.substr(0, key.find('.'));
  if (!settings_.WasSet(pass)) settings_.Set(pass, "true", source);
  if (key != "passes") return;
  for (const std::string& name : settings_.GetList(key)) registry_.FindPass(name);
}

void Configuration::Assign(const std::string& assignment, std::string_view source) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) Fail("{} takes KEY=VALUE, not '{}'", source, assignment);
  At([&] { return source; },
     [&] { Set(assignment.substr(0, equals), assignment.substr(equals + 1), source); });
}

void Configuration::Read(const std::string& path) {
  const YamlFile file = LoadYaml(path, "a configuration");
  const std::filesystem::path folder = std::filesystem::path(file.name).parent_path();
  std::vector<Yaml> leaves;
  Flatten(file.root, "", leaves);
  std::map<std::string_view, int> lines;
  for (const Yaml& leaf : leaves) {
    const std::string place = file.PlaceOf(leaf);
    At([&] { return place; },
       [&] {
         if (const auto [first, is_new] = lines.emplace(leaf.key, leaf.line); !is_new)
           Fail("duplicate key '{}', first on line {}", leaf.key, first->second);
         const bool is_pass = std::ranges::count(registry_.passes, leaf.key, &Pass::name) > 0;
         const std::string value = SpellLeaf(leaf, settings_.DeclarationOf(leaf.key), is_pass);
         Set(leaf.key, Locate(settings_.DeclarationOf(leaf.key), value, folder), place);
       });
  }
}

Settings Configuration::Finish() && {
  for (const Pass& pass : registry_.passes) {
    const std::string& option = pass.enabled_by;
    if (!option.empty() && settings_.ValueOf(option) != settings_.DeclarationOf(option).fallback)
      settings_.Set(pass.name, "true", option);
  }
  settings_.LoadFiles();
  return std::move(settings_);
}

Settings Configure(const Registry& registry, const Assignments& assignments) {
  Configuration configuration(registry);
  for (const auto& [key, value] : assignments) configuration.Set(key, value);
  return std::move(configuration).Finish();
}

}  // namespace graphopt
