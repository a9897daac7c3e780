// What each subcommand does. They return the exit status, and throw Error for bad input.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/logs.h"
#include "plugin/catalog.h"
#include "tools/cli/progress.h"

namespace graphopt::cli {

inline constexpr int kSuccess = 0;
inline constexpr int kDifferent = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kInternalError = 3;

struct OptArguments {
  std::string input;
  std::string output = "-";
  std::optional<std::string> passes, target, until;
  std::vector<std::string> assignments;
  std::string artifacts, statistics;
  bool training = false;
  bool check = false;
  bool remarks = false;
  bool print_after_each = false;
};

struct CheckArguments {
  std::string expected, actual;
  std::optional<std::string> numerics;
  uint64_t seed = 0;
};

struct PrintArguments {
  std::string input;
  std::string output = "-";
  bool as_json = false, as_dot = false;
  int history = 0;  // Positive to keep it, and negative to leave it out.
};

class Commands {
 public:
  explicit Commands(const std::vector<std::string>& plugins);

  int Opt(const OptArguments& arguments);
  int Check(const CheckArguments& arguments);
  int Print(const PrintArguments& arguments);
  int Verify(const std::string& input, bool is_strict);
  int Explain(const std::string& folder, const std::string& what);
  int Report(const std::string& root, const std::string& output);
  int ListPasses();

 private:
  Module Read(const std::string& path);
  void Write(const std::string& path, std::string_view contents);
  // Returns the exit status and the verdict.
  std::pair<int, std::string> Judge(const Module& expected, const Module& actual, Numerics numerics,
                                    uint64_t seed, Progress& progress);

  Catalog catalog_;
  Logs logs_;
};

}  // namespace graphopt::cli
