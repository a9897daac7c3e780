#pragma once

#include "rewrite/pair_editor.h"

namespace graphopt {

// Stages one bit for each element in place of a saved mask. Of numbers it keeps only whether each
// is above zero, and the backward gets ones and zeros.
Outcome SaveAsBits(PairEditor& editor, const Link& link);

}  // namespace graphopt
