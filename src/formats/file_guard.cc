#include "formats/file_guard.h"

#include <sys/param.h>

#include <cerrno>
#include <utility>

#include "ir/error.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

// Files are opened deep inside options, targets and plugins, and none of those may go unguarded.
thread_local FileGuard* current_guard = nullptr;

}  // namespace

FileGuard::FileGuard() : outer_(std::exchange(current_guard, this)) {}

FileGuard::~FileGuard() { current_guard = outer_; }

void FileGuard::Reads(const fs::path& path, std::string_view role) {
  if (current_guard == nullptr) return;
  Use read{path, std::string(role)};
  for (const Use& write : current_guard->writes_) CheckApart(write, read);
  current_guard->reads_.push_back(std::move(read));
}

void FileGuard::WillWrite(const fs::path& path, std::string_view role) {
  if (current_guard == nullptr) return;
  Use write{path, std::string(role)};
  for (const auto* uses : {&current_guard->reads_, &current_guard->writes_}) {
    for (const Use& other : *uses) CheckApart(write, other);
  }
  current_guard->writes_.push_back(std::move(write));
}

void FileGuard::CheckApart(const Use& write, const Use& other) {
  if (write.role == other.role || !IsSameFile(write.path, other.path)) return;
  Fail("writing {} would overwrite {}, which is {}; name another file", write.role,
       write.path.string(), other.role);
}

bool IsSameFile(const fs::path& a, const fs::path& b) {
  std::error_code error;
  if (fs::exists(a, error)) return fs::is_regular_file(a, error) && fs::equivalent(a, b, error);
  const auto place = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(FollowLinks(path), error), error);
  };
  return !place(a).empty() && place(a) == place(b);
}

fs::path FollowLinks(const fs::path& path) {
  fs::path target = path;
  for (int links = 0; links <= MAXSYMLINKS; ++links) {
    std::error_code is_no_link;
    const fs::path next = fs::read_symlink(target, is_no_link);
    if (is_no_link) return target;
    target = target.parent_path() / next;
  }
  Fail("cannot open {}: {}", path.string(), std::generic_category().message(ELOOP));
}

}  // namespace graphopt
