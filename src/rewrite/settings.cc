#include "rewrite/settings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include <algorithm>

#include "backends/folder.h"
#include "backends/tuning/table.h"
#include "formats/json_text.h"
#include "formats/yaml.h"

namespace graphopt {
namespace {

OptionValue Parse(std::string_view text, const OptionValue& like, bool may_be_negative) {
  if (std::holds_alternative<bool>(like)) return ParseFlag(text);
  if (std::holds_alternative<int64_t>(like)) return ParseInteger(text, may_be_negative);
  if (std::holds_alternative<double>(like)) return ParseNumber(text, may_be_negative);
  return std::string(text);
}

bool HasInputOnGpu(const Graph& graph) {
  for (NodeId id = graph.first(); id && graph[id].kind() == NodeKind::kPlaceholder;
       id = graph.next(id)) {
    if (graph.type(graph.result(id)).device.starts_with("cuda")) return true;
  }
  return false;
}

}  // namespace

Option OptionByTarget(std::string name, int64_t Target::* figure, std::string_view help) {
  return {.name = std::move(name),
          .fallback = (*LoadTarget("cpu")).*figure,
          .help = fmt::format("{}; the default is the target's", help),
          .by_target = figure};
}

std::string ToString(const OptionValue& value) {
  return std::visit([](const auto& held) { return fmt::to_string(held); }, value);
}

std::vector<std::string> SplitList(std::string_view text) {
  if (text.find('\n') != std::string_view::npos) return {std::string(text)};
  std::vector<std::string> items;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find_first_not_of(' ', begin), text.size());
    const bool is_quoted = text.substr(end).starts_with('"');
    if (is_quoted) {
      for (++end; end < text.size() && text[end] != '"';) end += text[end] == '\\' ? 2 : 1;
    }
    end = std::min(text.find(',', end), text.size());
    std::string item(text.substr(begin, end - begin));
    absl::StripAsciiWhitespace(&item);
    if (!item.empty()) items.push_back(is_quoted ? Unquote(item) : item);
  }
  return items;
}

std::string JoinList(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) {
    const bool is_plain = item.find_first_of(",\"\n") == std::string::npos;
    text += (text.empty() ? "" : ",") + (is_plain ? item : Quote(item));
  }
  return text;
}

bool MatchesPath(const std::string& pattern, const std::string& path) {
  return fnmatch(pattern.c_str(), path.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), path.c_str(), 0) == 0;
}

void Settings::Declare(const std::string& key, const Option& option) {
  entries_[key] = {option, option.fallback};
}

void Settings::Set(std::string_view key, std::string_view text, std::string_view source) {
  auto& entry = const_cast<Entry&>(Find(key));
  At([&] { return fmt::format("option '{}'", key); },
     [&] {
       if (!entry.option.choices.empty() && std::ranges::count(entry.option.choices, text) == 0) {
         Fail("unknown value '{}'{}", text, Suggest(text, entry.option.choices));
       }
       if (entry.option.check != nullptr) entry.option.check(text);
       entry.value = Parse(text, entry.value, entry.option.may_be_negative);
     });
  entry.was_set = true;
  entry.source = source;
}

std::vector<std::string> Settings::GetList(std::string_view key) const {
  if (DeclarationOf(key).is_list) return SplitList(Get<std::string>(key));
  std::vector<std::string> items =
      absl::StrSplit(Get<std::string>(key), ',', absl::SkipWhitespace());
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

std::map<std::string, OptionValue> Settings::All() const {
  std::map<std::string, OptionValue> values;
  for (const auto& [key, entry] : entries_) values.emplace(key, entry.value);
  return values;
}

void Settings::LoadFiles() {
  const auto with = [this](std::string_view key, const auto& load) {
    const std::string& source = Find(key).source;
    At([&] { return fmt::format("{}{}option '{}'", source, source.empty() ? "" : ": ", key); },
       [&] { load(Get<std::string>(key)); });
  };
  const auto& folder = Get<std::string>("target_folder");
  with("target_folder", TargetFilesIn);
  with("target", [&](const std::string& name) {
    cpu_target_ = gpu_target_ = LoadTarget(name == "auto" ? "cpu" : name, folder);
  });
  with("gpu_target", [&](const std::string& name) {
    if (Get<std::string>("target") == "auto") gpu_target_ = LoadTarget(name, folder);
  });
  with("tuning_table", [this](const std::string& source) {
    if (!source.empty()) tuning_table_ = std::make_shared<TuningTable>(LoadTable(source));
  });
}

const std::shared_ptr<const Target>& Settings::TargetFor(const Module& module) const {
  return HasInputOnGpu(module.graph) ? gpu_target_ : cpu_target_;
}

std::string Settings::Print(const Target& target) const {
  std::string given, defaults;
  for (const auto& [key, entry] : entries_) {
    const std::string value = QuoteYaml(ToString(entry.was_set || entry.option.by_target == nullptr
                                                     ? entry.value
                                                     : target.*entry.option.by_target));
    if (!entry.was_set) {
      defaults += fmt::format("# {}: {}\n", key, value);
    } else {
      given += fmt::format("{}: {}{}\n", key, value,
                           entry.source.empty() ? "" : "  # " + QuoteYaml(entry.source));
    }
  }
  return fmt::format("version: {}\n{}\n# Defaults, for target {}:\n{}", kYamlVersion, given,
                     QuoteYaml(target.name), defaults);
}

const Settings::Entry& Settings::Find(std::string_view key) const {
  const auto found = entries_.find(key);
  if (found != entries_.end()) return found->second;
  // If the pass is known, only its own options are worth offering.
  const std::string pass(key.substr(0, key.find('.')));
  std::vector<std::string> keys;
  for (const auto& [known, entry] : entries_) {
    if (!entries_.contains(pass) || known.starts_with(pass)) keys.push_back(known);
  }
  Fail("unknown option '{}'{}", key, Suggest(key, keys));
}

}  // namespace graphopt
