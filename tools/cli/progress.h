// One line on a terminal that says what a long run is doing. A short run shows nothing.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "pipeline/pipeline.h"

namespace graphopt::cli {

class Progress final : public PassObserver {
 public:
  // It stays silent unless it is wanted and standard error is a terminal.
  explicit Progress(bool is_wanted);

  void Show(std::string activity);
  void BeforePass(std::string_view name, const Module&) override {
    Show("running " + std::string(name));
  }
  // Clears the line for good, as the destructor does.
  void End() { ticker_ = {}; }

 private:
  void Tick(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any stopping_;
  std::string activity_;
  std::jthread ticker_;
};

}  // namespace graphopt::cli
