#include "graphopt/context.h"

#include "api/boundary.h"
#include "api/job.h"

namespace graphopt {
namespace {

template <class Change>
absl::Status Update(std::shared_ptr<const Catalog>& catalog, const Change& change) {
  return Guarded<absl::Status>([&] {
    catalog = std::make_shared<Catalog>(change(*catalog));
    return absl::OkStatus();
  });
}

}  // namespace

Context::Context() : catalog_(std::shared_ptr<void>(), &BuiltInCatalog()) {}

absl::Status Context::LoadPlugin(const std::filesystem::path& library) {
  return Update(catalog_, [&](const Catalog& old) { return WithLibrary(old, library); });
}

absl::Status Context::Extend(const GraphoptPlugin& plugin) {
  return Update(catalog_, [&](const Catalog& old) { return WithPlugin(old, plugin); });
}

absl::Status Context::AddPipeline(const std::string& name, const std::vector<std::string>& steps,
                                  bool repeats) {
  return Update(catalog_, [&](Catalog catalog) {
    catalog.registry.Add(Pipeline{name, "The host's own", steps, repeats});
    return catalog;
  });
}

}  // namespace graphopt
