#include "tools/cli/graphviz.h"

#include <cstdio>
#include <memory>

#include "ir/error.h"
#include "tools/cli/process.h"

namespace graphopt::cli {

std::optional<std::string> LayOut(const std::string& dot) {
  // Files, unlike pipes, cannot fill up while we are not reading.
  using File = std::unique_ptr<FILE, int (*)(FILE*)>;
  const File in(std::tmpfile(), std::fclose), out(std::tmpfile(), std::fclose);
  if (!in || !out || std::fwrite(dot.data(), 1, dot.size(), in.get()) != dot.size())
    return std::nullopt;
  std::rewind(in.get());

  try {
    if (RunProcess({"dot", "-Tsvg"}, fileno(in.get()), fileno(out.get())) != 0) return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }

  std::fseek(out.get(), 0, SEEK_END);
  std::string svg(std::ftell(out.get()), '\0');
  std::rewind(out.get());
  svg.resize(std::fread(svg.data(), 1, svg.size(), out.get()));
  return svg;
}

}  // namespace graphopt::cli
