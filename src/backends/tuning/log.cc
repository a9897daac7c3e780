#include "backends/tuning/log.h"

#include <cstdlib>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>

#include "formats/files.h"
#include "formats/yaml.h"

namespace graphopt {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kLogVersion = 1, kLogDepth = 5;
constexpr std::string_view kLogFile = "$GRAPHOPT_TUNING_LOG";

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Json ReadLog(const std::string& path) {
  std::error_code ignored;
  const std::string text =
      std::filesystem::is_regular_file(path, ignored) ? ReadFile(path, kLogFile) : "";
  if (text.empty()) return {{"version", kLogVersion}, {"contests", Json::array()}};
  bool is_deep = false;  // Writing a deep value would overflow the stack.
  const auto is_shallow = [&](int depth, Json::parse_event_t, Json&) {
    is_deep |= depth > kLogDepth;
    return !is_deep;
  };
  Json log = Json::parse(text, is_shallow, /*allow_exceptions=*/false);
  if (is_deep || !log.is_object() || log["version"] != kLogVersion || !log["contests"].is_array())
    Fail("GRAPHOPT_TUNING_LOG: {} is not a tuning log of version {}", path, kLogVersion);
  return log;
}

void Append(const std::string& path, const std::vector<Contest>& contests) {
  Json log = ReadLog(path);
  for (const Contest& contest : contests) {
    Json choices = Json::array();
    for (const Contest::Choice& choice : contest.choices) {
      choices.push_back({{"name", choice.name}, {"outcome", choice.outcome}});
      if (choice.seconds) choices.back()["seconds"] = *choice.seconds;
    }
    log["contests"].push_back({{"subject", contest.subject}, {"choices", choices}});
  }
  ReplaceFile(path, log.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace

TuningLog::TuningLog() : path_(Variable("GRAPHOPT_TUNING_LOG")) {
  const std::string shown = Variable("GRAPHOPT_TUNING_CHOICES");
  try {
    if (!shown.empty())
      shown_ = shown == "all" ? std::numeric_limits<size_t>::max() : ParseInteger(shown);
  } catch (const Invalid&) {
    Fail("GRAPHOPT_TUNING_CHOICES: expected a count or 'all', not '{}'", shown);
  }
  if (path_.empty()) return;
  FileGuard::WillWrite(path_, kLogFile);
  Append(path_, {});
}

std::string TuningLog::Record(const std::vector<Contest>& contests) const {
  if (!path_.empty()) Append(path_, contests);
  std::string text;
  for (const Contest& contest : contests) {
    std::string lines;
    size_t rank = 0, hidden = 0;
    for (const Contest::Choice& choice : contest.choices) {
      if (rank++ >= shown_ && !choice.is_notable) {
        ++hidden;
        continue;
      }
      if (choice.seconds) lines += fmt::format("{:10.3f} ms", *choice.seconds * 1e3);
      lines += fmt::format("  {}: {}\n", choice.name, choice.outcome);
    }
    if (lines.empty()) continue;
    text += fmt::format("{}\n{}", contest.subject, lines);
    if (hidden > 0)
      text += fmt::format("  and {} more; GRAPHOPT_TUNING_CHOICES=all shows them\n", hidden);
  }
  return text;
}

}  // namespace graphopt
