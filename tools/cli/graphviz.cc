#include "tools/cli/graphviz.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <memory>

namespace graphopt::cli {

std::optional<std::string> LayOut(const std::string& dot) {
  // Files, unlike pipes, cannot fill up while we are not reading.
  using File = std::unique_ptr<FILE, int (*)(FILE*)>;
  const File in(std::tmpfile(), std::fclose), out(std::tmpfile(), std::fclose);
  if (!in || !out || std::fwrite(dot.data(), 1, dot.size(), in.get()) != dot.size())
    return std::nullopt;
  std::rewind(in.get());

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(in.get()), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(out.get()), STDOUT_FILENO);
  std::string program = "dot", format = "-Tsvg";
  const std::array<char*, 3> arguments = {program.data(), format.data(), nullptr};
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) != child || status != 0) return std::nullopt;

  std::fseek(out.get(), 0, SEEK_END);
  std::string svg(std::ftell(out.get()), '\0');
  std::rewind(out.get());
  svg.resize(std::fread(svg.data(), 1, svg.size(), out.get()));
  return svg;
}

}  // namespace graphopt::cli
