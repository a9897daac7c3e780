// One offline HTML page for a dossier. Its markup, style and script are in page/.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "explain/dossier.h"

namespace graphopt {

// Lays a Graphviz graph out as SVG, if it can.
using Layouter = std::function<std::optional<std::string>(const std::string& dot)>;

std::string WriteReport(const Dossier& dossier, std::string_view title, const Layouter& lay_out);

}  // namespace graphopt
