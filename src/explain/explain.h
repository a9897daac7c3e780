// Answers "where did this node come from, what became of my line, and why wasn't it optimized?"
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "pipeline/registry.h"

namespace graphopt {

// `what` is a node, `node[slice]`, `file:line`, a file, a pass, a rule, or any part of a module's
// or a parameter's path. Every artifacts folder at or below `root` is asked. Throws Invalid if none
// knows it.
std::string Explain(const std::filesystem::path& root, std::string_view what,
                    const Registry& registry);

}  // namespace graphopt
