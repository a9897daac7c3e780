#pragma once

#include <graphopt/plugin.h>

namespace acme {

using namespace graphopt::plugin;

Outcome FoldScale(Rewriter& rewriter, const Call& linear);
void AddSnake(Registry& registry);

}  // namespace acme
