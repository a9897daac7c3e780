// Runs other programs, without a shell.
#pragma once

#include <unistd.h>

#include <string>
#include <vector>

namespace graphopt::cli {

// Waits for it, and returns its status as `waitpid` gives it. `input` and `output` are descriptors.
// Throws Invalid if it cannot be started.
int RunProcess(std::vector<std::string> command, int input = STDIN_FILENO,
               int output = STDOUT_FILENO);

}  // namespace graphopt::cli
