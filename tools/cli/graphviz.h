#pragma once

#include <optional>
#include <string>

namespace graphopt::cli {

// Runs Graphviz's `dot` for SVG. Gives nothing if that is not installed, or fails.
std::optional<std::string> LayOut(const std::string& dot);

}  // namespace graphopt::cli
