// The tuning log, which $GRAPHOPT_TUNING_CHOICES and $GRAPHOPT_TUNING_LOG set: docs/tuning.md.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace graphopt {

// The alternatives for one model or one matmul, the best first.
struct Contest {
  struct Choice {
    std::string name, outcome;
    std::optional<double> seconds;
    bool is_notable = false;  // It is shown whatever the limit.
  };
  std::string subject;
  std::vector<Choice> choices;
};

// Each method throws Invalid.
class TuningLog {
 public:
  // Checks the variables and the file, so that a mistake shows before any time is spent.
  TuningLog();

  // Adds the contests to the file, if there is one, and returns the lines to show.
  std::string Record(const std::vector<Contest>& contests) const;

 private:
  size_t shown_ = 10;
  std::string path_;
};

}  // namespace graphopt
