#include "ops/entries/entries.h"

namespace graphopt {

void AddArithmeticOps(OpTable& /*table*/) {}

}  // namespace graphopt
