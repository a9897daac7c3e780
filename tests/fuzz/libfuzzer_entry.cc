// Runs the target that $GRAPHOPT_FUZZ_TARGET names, so that one program serves for all.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>

#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

const FuzzTarget& ChosenTarget() {
  const char* name = std::getenv("GRAPHOPT_FUZZ_TARGET");
  const auto* found =
      std::ranges::find(kFuzzTargets, name != nullptr ? name : "", &FuzzTarget::name);
  if (found == kFuzzTargets.end()) throw std::runtime_error("GRAPHOPT_FUZZ_TARGET names no target");
  return *found;
}

}  // namespace
}  // namespace graphopt

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const graphopt::FuzzTarget& target = graphopt::ChosenTarget();
  target.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
