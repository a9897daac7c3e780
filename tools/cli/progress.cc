#include "tools/cli/progress.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>

namespace graphopt::cli {

using namespace std::chrono_literals;

Progress::Progress(bool is_wanted) {
  if (is_wanted && isatty(STDERR_FILENO) != 0)
    ticker_ = std::jthread([this](const std::stop_token& stop) { Tick(stop); });
}

void Progress::Show(std::string activity) {
  const std::scoped_lock lock(mutex_);
  activity_ = std::move(activity);
}

void Progress::Tick(const std::stop_token& stop) {
  constexpr const char* kClearLine = "\r\033[K";
  const auto start = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  bool has_shown = false;
  while (!stopping_.wait_for(lock, stop, has_shown ? 100ms : 500ms,
                             [&] { return stop.stop_requested(); })) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "%s%.1f s: %s", kClearLine, elapsed.count(), activity_.c_str());
    has_shown = true;
  }
  if (has_shown) std::fputs(kClearLine, stderr);
}

}  // namespace graphopt::cli
