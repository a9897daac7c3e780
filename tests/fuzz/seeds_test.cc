// Keeps the fuzzers working without a build of their own: each must accept its seeds.
#include <gmock/gmock.h>

#include "formats/files.h"
#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

TEST(FuzzTest, TargetsAcceptTheirSeeds) {
  const std::filesystem::path seeds = GRAPHOPT_TESTS_FOLDER "/fuzz/seeds";
  for (const FuzzTarget& target : kFuzzTargets) {
    for (const auto& file : std::filesystem::directory_iterator(seeds / target.name)) {
      EXPECT_TRUE(target.run(ReadFile(file, "a seed"))) << file;
    }
  }
}

}  // namespace
}  // namespace graphopt
