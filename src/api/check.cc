#include "graphopt/check.h"

#include <fmt/ranges.h>

#include "api/boundary.h"
#include "api/job.h"
#include "explain/provenance.h"
#include "formats/files.h"
#include "formats/text.h"

namespace graphopt {
namespace {

std::vector<std::string> LostProvenance(const Module& before, const Module& after) {
  std::vector<std::string> flaws;
  Provenance provenance(after.origins);
  const std::vector<OriginId> live = after.LiveOrigins();
  if (std::ranges::any_of(live, [&](OriginId id) { return provenance.SourcesOf(id).empty(); }))
    flaws.emplace_back("a node descends from no node of the input");
  const std::vector<Fate> fates = FindFates(after.origins, live);
  for (const OriginId input : before.LiveOrigins()) {
    if (fates[input.index].lives || fates[input.index].removed_by != nullptr) continue;
    flaws.push_back(fmt::format("nothing says what became of '{}'", after.origins[input].node));
  }
  return flaws;
}

}  // namespace

absl::StatusOr<Verdict> Check(const Program& expected, const Program& actual, uint64_t seed,
                              Unchecked policy) {
  return Guarded<absl::StatusOr<Verdict>>([&]() -> absl::StatusOr<Verdict> {
    const Module& module = ProgramAccess::Unwrap(actual);
    auto [compared, differences, unchecked] =
        CompareAsPrograms(ProgramAccess::CatalogOf(expected), ProgramAccess::Unwrap(expected),
                          module, module.numerics, seed);
    if (differences.empty() && !unchecked.empty() && policy == Unchecked::kFails) {
      return absl::FailedPreconditionError(
          fmt::format("the check is incomplete: {}", fmt::join(unchecked, "; ")));
    }
    return Verdict{compared, std::move(differences), std::move(unchecked)};
  });
}

absl::StatusOr<RewriteTrial> TryRewrite(std::string_view graph, const Options& options,
                                        const Context& context) {
  absl::StatusOr<Program> before = Program::Parse(graph, context);
  if (!before.ok()) return before.status();
  Program after = ProgramAccess::Wrap(ProgramAccess::Unwrap(*before), context);
  absl::StatusOr<Report> report = RunPasses(after, options);
  if (!report.ok()) return report.status();
  absl::StatusOr<Verdict> verdict = Check(*before, after, /*seed=*/1, Unchecked::kAllowed);
  if (!verdict.ok()) return verdict.status();
  std::vector<std::string> flaws =
      LostProvenance(ProgramAccess::Unwrap(*before), ProgramAccess::Unwrap(after));

  const std::string saved = after.ToJson();
  absl::StatusOr<Program> again = Program::Parse(saved, context);
  if (!again.ok()) return again.status();
  if (again->ToJson() != saved) flaws.emplace_back("saving and loading it changes it");
  const absl::StatusOr<Program> printed =
      Program::Parse(PrintText(ProgramAccess::Unwrap(after)), context);
  if (!printed.ok()) return printed.status();
  if (printed->ToJson() != saved) flaws.emplace_back("printing and parsing it changes it");
  if (const absl::Status status = RunPasses(*again, options).status(); !status.ok()) return status;
  if (again->ToJson() != saved) flaws.push_back("a second run changes it to\n" + again->ToText());
  return RewriteTrial{std::move(after), *std::move(report), *std::move(verdict), std::move(flaws)};
}

absl::StatusOr<std::string> CanonicalText(std::string_view graph, const Context& context) {
  return Guarded<absl::StatusOr<std::string>>([&] {
    const Catalog& catalog = ProgramAccess::Unwrap(context);
    Module module = ParseModule(graph, *catalog.ops);
    RunJob(module, catalog, Configure(catalog.registry, {{"passes", "normalize"}}));
    module.stage = Stage::kPreGrad;
    module.numerics = Numerics::kBitExact;
    for (Graph* each : module.AllGraphs()) {
      size_t count = 0;
      const auto fresh = [&] { return Label{module.pool->Store(fmt::format("v{}", count++))}; };
      for (const NodeId id : each->nodes()) {
        (*each)[id].label = fresh();
        if (!(*each)[id].returns_tuple) continue;
        for (const ValueId result : each->results(id)) each->label(result) = fresh();
      }
    }
    return PrintText(module, History::kOmit);
  });
}

}  // namespace graphopt
