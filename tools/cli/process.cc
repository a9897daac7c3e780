#include "tools/cli/process.h"

#include <spawn.h>
#include <sys/wait.h>

#include <system_error>

#include "ir/error.h"

namespace graphopt::cli {

int RunProcess(std::vector<std::string> command, int input, int output) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t child = 0;
  int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error == 0 && waitpid(child, &status, 0) != child) error = errno;
  if (error != 0) Fail("cannot run {}: {}", command[0], std::generic_category().message(error));
  return status;
}

}  // namespace graphopt::cli
