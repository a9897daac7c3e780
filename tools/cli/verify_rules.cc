#include <algorithm>

#include "rules/load.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {

int Commands::VerifyRules(const std::vector<std::string>& files) {
  const std::vector<rules::CheckedRule> checked =
      CheckRules(rules::ReadSources(files), *catalog_.ops);
  if (checked.empty()) Fail("there is no rule to check");
  std::string report;
  for (const rules::CheckedRule& each : checked) report += each.Describe() + "\n";
  Write("-", report);
  return std::ranges::all_of(checked, &rules::CheckedRule::is_usable) ? kSuccess : kDifferent;
}

}  // namespace graphopt::cli
