#pragma once

#include "rewrite/pass.h"

namespace graphopt {

// Removes the forward's calls that only served what it no longer saves. Those in `replaced` go even
// if they check their data, since other calls now do.
void RemoveUnused(PassContext& context, absl::Span<const NodeId> replaced = {});

}  // namespace graphopt
