#include "ops/entries/entries.h"

namespace graphopt {

void AddStructuralOps(OpTable& /*table*/) {}

}  // namespace graphopt
