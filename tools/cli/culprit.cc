// `bisect` and `reduce`.
#include <spdlog/spdlog.h>
#include <sys/wait.h>

#include <cstdlib>
#include <iostream>

#include "api/experiment.h"
#include "formats/files.h"
#include "formats/json.h"
#include "tools/cli/commands.h"
#include "tools/cli/process.h"

namespace graphopt::cli {
namespace {

namespace fs = std::filesystem;

// Not an Error, which `reduce` would take for a fault of the candidate.
struct CommandFault : PluginFault {
  using PluginFault::PluginFault;
};

// The user's own check, which gets the two graphs' files as its last arguments.
class UserCommand {
 public:
  explicit UserCommand(std::vector<std::string> words) : words_(std::move(words)) {
    std::error_code ignored;
    for (const std::string& word : words_) {
      if (fs::exists(word, ignored)) FileGuard::Reads(word, "a part of COMMAND");
    }
    std::string folder = fs::temp_directory_path(ignored) / "graphopt-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr)
      Fail("cannot create {}: {}", folder, std::generic_category().message(errno));
    folder_ = folder;
    words_.insert(words_.end(), {folder_ / "before.json", folder_ / "after.json"});
  }
  UserCommand(const UserCommand&) = delete;
  ~UserCommand() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  std::optional<std::string> operator()(const Module& before, const Module& after) const try {
    ReplaceFile(words_.end()[-2], WriteJson(before));
    ReplaceFile(words_.back(), WriteJson(after));
    const int status = RunProcess(words_, STDIN_FILENO, STDERR_FILENO);
    if (status == 0) return std::nullopt;
    return WIFEXITED(status)
               ? fmt::format("{} exited with {}", words_[0], WEXITSTATUS(status))
               : fmt::format("{} was ended by signal {}", words_[0], WTERMSIG(status));
  } catch (const Error& error) {
    throw CommandFault(error.what());
  }

 private:
  std::vector<std::string> words_;
  fs::path folder_;
};

class Examiner {
 public:
  Examiner(const Catalog& catalog, const CulpritArguments& arguments, bool shows_progress)
      : catalog_(catalog), seed_(arguments.seed), progress_(shows_progress) {
    if (!arguments.command.empty()) command_.emplace(arguments.command);
  }

  std::optional<std::string> operator()(const Module& before, const Module& after) {
    progress_.Show(fmt::format("check {}, of {} calls", ++checks_, before.CountCalls()));
    if (command_) return (*command_)(before, after);
    const Comparison comparison = CompareAsPrograms(catalog_, before, after, after.numerics, seed_);
    if (checks_ == 1) unchecked_ = comparison.unchecked;
    if (comparison.differences.empty()) return std::nullopt;
    return comparison.differences.front();
  }

  bool is_complete() const { return unchecked_.empty(); }

  void Finish() {
    progress_.End();
    for (const std::string& reason : unchecked_) spdlog::warn("warning: unchecked: {}", reason);
  }

 private:
  const Catalog& catalog_;
  uint64_t seed_;
  Progress progress_;
  std::optional<UserCommand> command_;
  size_t checks_ = 0;
  std::vector<std::string> unchecked_;
};

std::string Describe(const Culprit& culprit) {
  if (culprit.number == 0)
    return fmt::format("the check fails before any rewrite:\n  {}\n", culprit.failure);
  return fmt::format("the check first fails after rewrite {}:\n{}  {}\n", culprit.number,
                     culprit.rewrite.empty() ? "" : fmt::format("  {}\n", culprit.rewrite),
                     culprit.failure) +
         fmt::format("--set rewrite_limit={} stops before it\n", culprit.number - 1);
}

}  // namespace

int Commands::Bisect(const CulpritArguments& arguments) {
  const Settings settings = SettingsFor(arguments.flags);
  const Module module = Read(arguments.input);
  Examiner judge(catalog_, arguments, logs_.is_quiet() && arguments.command.empty());
  const std::optional<Culprit> culprit =
      graphopt::Bisect({catalog_, settings, std::ref(judge)}, module);
  judge.Finish();
  if (culprit || judge.is_complete()) {
    Write("-", culprit ? Describe(*culprit) : "the check passes after the last rewrite\n");
    return culprit ? kDifferent : kSuccess;
  }
  Write("-", fmt::format("the check is incomplete; what it could compare agrees\n{}",
                         arguments.allows_unchecked ? "" : kUncheckedHint));
  return arguments.allows_unchecked ? kSuccess : kDifferent;
}

int Commands::Reduce(const CulpritArguments& arguments) {
  const Settings settings = SettingsFor(arguments.flags);
  WillWrite(arguments.output, "the reduced graph");
  const Module module = Read(arguments.input);
  Examiner judge(catalog_, arguments, logs_.is_quiet() && arguments.command.empty());
  const Experiment experiment{catalog_, settings, std::ref(judge)};
  const Module reduced = graphopt::Reduce(experiment, module);
  Write(arguments.output, WriteJson(reduced, History::kOmit));
  const std::optional<Culprit> culprit = graphopt::Bisect(experiment, reduced);
  judge.Finish();
  spdlog::info("calls: {} -> {}", module.CountCalls(), reduced.CountCalls());
  if (culprit) std::cerr << Describe(*culprit);
  return kSuccess;
}

}  // namespace graphopt::cli
