#pragma once

#include <map>
#include <string_view>

#include "rewrite/pass.h"

namespace graphopt {

inline constexpr std::string_view kBatchDropout = "batch_dropout";

// The dropouts whose masks depend on whether a symbolic size is small, by name, each with the most
// elements that count as small. A host that compiles a module for several sizes guards on these.
std::map<std::string_view, int64_t> FindSizeBounds(const Module& module, const Settings& settings);

}  // namespace graphopt
