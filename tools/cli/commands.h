// What each subcommand does. They return the exit status, and throw Error for bad input.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/logs.h"
#include "eval/check.h"
#include "formats/file_guard.h"
#include "formats/streamed_files.h"
#include "plugin/catalog.h"
#include "tools/cli/progress.h"

namespace graphopt::cli {

inline constexpr int kSuccess = 0;
inline constexpr int kDifferent = 1;  // Or not known to be equal.
inline constexpr int kBadInput = 2;
inline constexpr int kInternalError = 3;

inline constexpr std::string_view kUncheckedHint =
    "an incomplete check fails; --allow-unchecked accepts it\n";

// The flags that set options.
struct OptionFlags {
  std::vector<std::string> configs, assignments, rules;
  std::optional<std::string> passes, target, table, until, legalize;
  bool training = false;
};

// The flags that name files of tensors. Each may be empty.
struct TensorFlags {
  std::string weights, inputs;
  bool allows_extra = false;
};

struct OptArguments {
  std::string input;
  std::string output = "-";
  OptionFlags flags;
  TensorFlags tensors;
  std::string weights_output, artifacts, statistics;
  bool print_config = false;
  bool check = false, allows_unchecked = false;
  bool remarks = false;
  bool print_after_each = false;
};

struct RunArguments {
  std::string input;
  std::string output = "-";
  std::string written;
  OptionFlags flags;
  TensorFlags tensors;
  uint64_t seed = 0;
  int threads = 1;
};

struct TuneArguments {
  std::string input;
  std::string output = "-";
  std::string lookup_table;
  OptionFlags flags;
};

struct DiffArguments {
  std::vector<std::string> inputs, grid;
  // Given once, each is for both sides, and given twice, for one side each.
  std::vector<std::string> configs, targets, tables;
  OptionFlags flags;
  bool as_json = false;
};

struct CheckArguments {
  std::string expected, actual;
  std::optional<std::string> numerics;
  TensorFlags tensors;
  std::string actual_weights;  // If they are not the reference's.
  bool allows_unchecked = false;
  uint64_t seed = 0;
};

struct CulpritArguments {
  std::string input;
  std::string output = "-";
  OptionFlags flags;
  std::vector<std::string> command;  // The user's own check.
  bool allows_unchecked = false;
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
  int Run(const RunArguments& arguments);
  int Check(const CheckArguments& arguments);
  int Bisect(const CulpritArguments& arguments);
  int Reduce(const CulpritArguments& arguments);
  int Print(const PrintArguments& arguments);
  int Verify(const std::string& input, bool is_strict);
  int VerifyRules(const std::vector<std::string>& files);
  int Explain(const std::string& folder, const std::string& what);
  int Report(const std::string& root, const std::string& output);
  int ListPasses();
  int Targets(const std::string& name, const OptionFlags& flags);
  int Tune(const TuneArguments& arguments);
  int Diff(const DiffArguments& arguments);

 private:
  // `defaults` give way to the environment, and that to the flags.
  Settings SettingsFor(const OptionFlags& flags, const Assignments& defaults = {}) const;
  Module Read(const std::string& path);
  // Declares an output to the FileGuard, unless it is standard output or none.
  static void WillWrite(const std::string& path, std::string_view role);
  void Write(const std::string& path, const ByteSource& contents);
  void Write(const std::string& path, std::string_view text) { Write(path, SourceOf(text)); }
  // Returns the exit status and the verdict.
  std::pair<int, std::string> Judge(const Module& expected, const Module& actual, Numerics numerics,
                                    uint64_t seed, const GivenData& given, bool allows_unchecked,
                                    Progress& progress);

  FileGuard guard_;  // First, since plugins are files too.
  Catalog catalog_;
  Logs logs_;
};

}  // namespace graphopt::cli
