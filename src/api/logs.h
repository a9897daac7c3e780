// One spdlog logger for each component: `io`, `pipeline`, `check`, and every pass.
#pragma once

#include <spdlog/logger.h>

#include <map>
#include <string>
#include <string_view>

#include "pipeline/pipeline.h"

namespace graphopt {

std::vector<std::string> LogComponents(const Registry& registry);

// By component. The empty name stands for all the others.
using LogLevels = std::map<std::string, spdlog::level::level_enum, std::less<>>;

// Reads $GRAPHOPT_LOG, such as "info,batch_linear=debug". Throws Invalid for a word that it lacks.
LogLevels LogLevelsFromEnvironment(const Registry& registry);

// "node 'y' (model.py:41): batch_linear applied [siblings]: 8 calls of linear as one"
std::string DescribeRemark(const Module& module, const Remark& remark);

class Logs final : public PassObserver {
 public:
  // To standard error, as the environment asks.
  explicit Logs(const Registry& registry);
  Logs(LogLevels levels, spdlog::sink_ptr sink)
      : levels_(std::move(levels)), sink_(std::move(sink)) {}

  bool is_quiet() const { return levels_.empty(); }
  spdlog::logger& operator[](std::string_view component);
  void AfterPass(const PassRun& run) override;

 private:
  LogLevels levels_;
  spdlog::sink_ptr sink_;
  std::map<std::string, spdlog::logger, std::less<>> loggers_;
};

}  // namespace graphopt
