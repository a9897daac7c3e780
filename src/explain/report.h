// One offline HTML page for an optimization record. Its markup, style and script are in page/.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "explain/optimization_record.h"
#include "pipeline/registry.h"

namespace graphopt {

// Lays a Graphviz graph out as SVG, if it can.
using Layouter = std::function<std::optional<std::string>(const std::string& dot)>;

std::string WriteReport(const OptimizationRecord& record, const Registry& registry,
                        std::string_view title, const Layouter& lay_out);

}  // namespace graphopt
