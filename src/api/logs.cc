#include "api/logs.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <cstdlib>

namespace graphopt {
namespace {

void AddLevel(const Registry& registry, const std::string& setting, LogLevels& levels) {
  const size_t equals = setting.find('=');
  const std::string component(
      absl::StripAsciiWhitespace(setting.substr(0, equals == std::string::npos ? 0 : equals)));
  const std::string level(absl::StripAsciiWhitespace(setting.substr(equals + 1)));
  const std::vector<std::string> components = LogComponents(registry);
  // The variable is read without regard to case, but a plugin's pass may have capitals.
  const auto found = std::ranges::find_if(components, [&](const std::string& name) {
    return absl::AsciiStrToLower(name) == component;
  });
  if (!component.empty() && found == components.end()) {
    Fail("unknown component '{}'{}", component, Suggest(component, components));
  }
  levels[component.empty() ? component : *found] = spdlog::level::level_enum(
      ParseChoice("level", level == "warn" ? "warning" : level,
                  {"trace", "debug", "info", "warning", "error", "critical", "off"}));
}

}  // namespace

std::vector<std::string> LogComponents(const Registry& registry) {
  std::vector<std::string> components = {"io", "pipeline", "check"};
  std::ranges::transform(registry.passes, std::back_inserter(components), &Pass::name);
  return components;
}

LogLevels LogLevelsFromEnvironment(const Registry& registry) {
  const char* variable = std::getenv("GRAPHOPT_LOG");
  const std::string settings = absl::AsciiStrToLower(variable != nullptr ? variable : "");
  LogLevels levels;
  for (const auto setting : absl::StrSplit(settings, ',', absl::SkipWhitespace())) {
    At([] { return "GRAPHOPT_LOG"; }, [&] { AddLevel(registry, std::string(setting), levels); });
  }
  return levels;
}

std::string DescribeRemark(const Module& module, const Remark& remark) {
  return fmt::format("{}: {} {} [{}]{}{}", DescribeNode(module, module.InInput(remark.node)),
                     remark.pass->name, remark.applied ? "applied" : "declined", remark.code,
                     remark.message.empty() ? "" : ": ", remark.message);
}

Logs::Logs(const Registry& registry)
    : Logs(LogLevelsFromEnvironment(registry), std::make_shared<spdlog::sinks::stderr_sink_mt>()) {
  sink_->set_pattern("[%n] %l: %v");
}

spdlog::logger& Logs::operator[](std::string_view component) {
  const auto [entry, is_new] =
      loggers_.try_emplace(std::string(component), std::string(component), sink_);
  if (is_new) {
    const auto level = levels_.find(levels_.contains(component) ? component : "");
    entry->second.set_level(level != levels_.end() ? level->second : spdlog::level::warn);
  }
  return entry->second;
}

void Logs::AfterPass(const PassRun& run) {
  if (is_quiet()) return;
  std::map<std::string_view, std::array<size_t, 2>> counts;
  for (const Remark& remark : run.remarks) {
    ++counts[remark.pass->name][remark.applied ? 0 : 1];
    spdlog::logger& logger = (*this)[remark.pass->name];
    if (logger.should_log(spdlog::level::debug))
      logger.debug("{}", DescribeRemark(run.module, remark));
  }
  for (const auto& [pass, count] : counts)
    (*this)[pass].info("{} applied, {} declined", count[0], count[1]);
  spdlog::logger& pipeline = (*this)["pipeline"];
  pipeline.log(run.changed ? spdlog::level::info : spdlog::level::debug, "{} {} in {:.2f} ms",
               run.name, run.changed ? "changed the graph" : "changed nothing", run.seconds * 1e3);
  if (run.changed && pipeline.should_log(spdlog::level::trace))
    pipeline.trace("after {}:\n{}", run.name, run.Print());
}

}  // namespace graphopt
