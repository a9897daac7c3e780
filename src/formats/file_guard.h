// Keeps a slip of the hand from overwriting a file that a command needs.
//
// Whatever reads or writes a file says here what it takes the file for. A file may be replaced by a
// new version of itself, as a graph is by the optimized graph, but by nothing else.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

// What a file is taken for, in a message's words.
inline constexpr std::string_view kGraphFile = "the graph", kTableFile = "the tuning table",
                                  kArtifactFile = "an artifact";

// Covers its thread while it lives. Without one, nothing is refused.
class FileGuard {
 public:
  FileGuard();
  ~FileGuard();
  FileGuard(const FileGuard&) = delete;
  FileGuard& operator=(const FileGuard&) = delete;

  // These throw Invalid for the second of two uses that clash, so declare outputs before the work.
  static void Reads(const std::filesystem::path& path, std::string_view role);
  static void WillWrite(const std::filesystem::path& path, std::string_view role);

 private:
  struct Use {
    std::filesystem::path path;
    std::string role;
  };

  static void CheckApart(const Use& write, const Use& other);

  std::vector<Use> reads_, writes_;
  FileGuard* outer_;
};

// Through links too, and for a file that is not there yet. Never for a device or a pipe.
bool IsSameFile(const std::filesystem::path& a, const std::filesystem::path& b);

// Where a chain of symbolic links ends, even at a file that is not there yet.
std::filesystem::path FollowLinks(const std::filesystem::path& path);

}  // namespace graphopt
