// Writes files so that no failure loses what they held.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <list>
#include <random>

#include "formats/files.h"
#include "formats/streamed_files.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

// A signal waits this long, which a graph of a million nodes fits. Weights may take minutes.
constexpr std::chrono::seconds kUninterrupted{3};

// Reports the system call that has just failed.
void Require(bool succeeded, const fs::path& path) {
  if (succeeded) return;
  const std::string cause = std::generic_category().message(errno);
  Fail("cannot write {}: {}", path.string(), cause);
}

class Descriptor {
 public:
  // Failures name `path`.
  Descriptor(int number, const fs::path& path) : number_(number), path_(path) {
    Require(number >= 0, path);
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }
  void Write(std::string_view contents) const {
    while (!contents.empty()) {
      const ssize_t count = write(number_, contents.data(), contents.size());
      Require(count >= 0 || errno == EINTR, path_);
      if (count > 0) contents.remove_prefix(count);
    }
  }
  void Write(const ByteSource& contents) const {
    contents([this](std::string_view piece) { Write(piece); });
  }
  // Some file systems report a full disk only here.
  void Close() { Require(close(std::exchange(number_, -1)) == 0, path_); }

 private:
  int number_;
  const fs::path& path_;
};

// A device or a pipe cannot be replaced, and holds nothing that could be lost. `/dev/stderr` may
// lead to a log, which must be added to. Returns whether the file is one of those.
bool WriteIfStream(const StreamedFile& file) {
  struct stat status{};
  if (stat(file.path.c_str(), &status) != 0) return false;
  for (const int standard : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat stream{};
    if (fstat(standard, &stream) != 0) continue;
    if (stream.st_dev != status.st_dev || stream.st_ino != status.st_ino) continue;
    Descriptor(fcntl(standard, F_DUPFD_CLOEXEC, 0), file.path).Write(file.contents);
    return true;
  }
  if (S_ISREG(status.st_mode)) return false;
  Descriptor(open(file.path.c_str(), O_WRONLY | O_CLOEXEC), file.path).Write(file.contents);
  return true;
}

class HeldSignals {
 public:
  HeldSignals() {
    sigset_t held;
    sigemptyset(&held);
    for (const int each : kSignals) sigaddset(&held, each);
    pthread_sigmask(SIG_BLOCK, &held, &before_);
  }
  ~HeldSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;

  // Whether one waits that will end the process.
  bool IsFatal() const {
    sigset_t pending;
    sigpending(&pending);
    return std::ranges::any_of(kSignals, [&](int each) {
      struct sigaction action{};
      return sigismember(&pending, each) == 1 && sigismember(&before_, each) == 0 &&
             sigaction(each, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
    });
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGXFSZ};
  sigset_t before_{};
};

// New contents, beside the file that they are for. It is removed unless it is published.
// A link stays a link.
class Draft {
 public:
  explicit Draft(const StreamedFile& file) : file_(file), target_(FollowLinks(file.path)) {}
  ~Draft() {
    if (!draft_.empty()) unlink(draft_.c_str());
    if (!backup_.empty()) unlink(backup_.c_str());
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  void Write(const HeldSignals& signals) {
    struct stat old{};
    replaces_ = stat(target_.c_str(), &old) == 0;
    const fs::path draft = FreshPath();
    const mode_t mode = replaces_ ? old.st_mode & ALLPERMS : DEFFILEMODE;
    Descriptor out(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode), file_.path);
    draft_ = draft;
    const auto deadline = std::chrono::steady_clock::now() + kUninterrupted;
    file_.contents([&](std::string_view piece) {
      if (std::chrono::steady_clock::now() > deadline && signals.IsFatal()) throw Cancelled();
      out.Write(piece);
    });
    if (replaces_) {
      fchmod(out.number(), mode);  // Undoes the umask, where the file system has modes.
      // Otherwise a power cut could leave neither version. Not every file system can.
      Require(fsync(out.number()) == 0 || errno == EINVAL, file_.path);
    }
    out.Close();
  }

  void Publish(bool may_be_withdrawn) {
    if (const fs::path backup = may_be_withdrawn && replaces_ ? FreshPath() : fs::path();
        !backup.empty() && link(target_.c_str(), backup.c_str()) == 0)
      backup_ = backup;
    Require(rename(draft_.c_str(), target_.c_str()) == 0, file_.path);
    draft_.clear();
  }

  // Puts back what was there, if it has been published.
  void Withdraw() {
    if (!draft_.empty()) return;
    if (!replaces_) unlink(target_.c_str());
    if (!backup_.empty()) rename(std::exchange(backup_, {}).c_str(), target_.c_str());
  }

 private:
  fs::path FreshPath() const {
    return target_.parent_path() / fmt::format(".graphopt-{:08x}.tmp", std::random_device()());
  }

  const StreamedFile& file_;
  fs::path target_, draft_, backup_;
  bool replaces_ = false;
};

}  // namespace

void ReplaceFile(const fs::path& path, std::string_view contents) {
  ReplaceFiles({{path, contents}});
}

void ReplaceFiles(const std::vector<NewContents>& files) {
  std::vector<StreamedFile> streamed;
  streamed.reserve(files.size());
  for (const auto& [path, contents] : files) streamed.push_back({path, SourceOf(contents)});
  ReplaceStreamedFiles(streamed);
}

void ReplaceStreamedFiles(const std::vector<StreamedFile>& files) {
  std::vector<const StreamedFile*> regular;
  for (const StreamedFile& file : files) {
    if (!WriteIfStream(file)) regular.push_back(&file);  // A stream may block, so signals work.
  }
  const HeldSignals held;
  std::list<Draft> drafts;
  for (const StreamedFile* file : regular) drafts.emplace_back(*file).Write(held);
  try {
    for (Draft& draft : drafts) draft.Publish(/*may_be_withdrawn=*/&draft != &drafts.back());
  } catch (const Error&) {
    for (Draft& draft : drafts) draft.Withdraw();
    throw;
  }
}

}  // namespace graphopt
