#include "pipeline/registry.h"

#include <algorithm>

#include "formats/scanner.h"

namespace graphopt {
namespace {

std::vector<std::string> NamesIn(const Registry& registry) {
  std::vector<std::string> names;
  std::ranges::transform(registry.passes, std::back_inserter(names), &Pass::name);
  std::ranges::transform(registry.pipelines, std::back_inserter(names), &Pipeline::name);
  return names;
}

void CheckNewName(const Registry& registry, const std::string& name) {
  if (!IsIdentifier(name)) Fail("the name '{}' is not an identifier", name);
  std::vector<std::string> taken = NamesIn(registry);
  std::ranges::transform(GlobalOptions(), std::back_inserter(taken), &Option::name);
  taken.insert(taken.end(), {"artifacts", "plugins"});  // Options that only Python has.
  taken.insert(taken.end(), {"config", "version"});     // These name a file, and its format.
  if (std::ranges::count(taken, name) == 0) return;
  const auto duplicate = std::ranges::find(registry.passes, name, &Pass::name);
  const bool is_plugins = duplicate != registry.passes.end() && !duplicate->plugin.empty();
  Fail("duplicate name: {} already has a pass, a pipeline or an option '{}'",
       is_plugins ? duplicate->plugin : "graphopt", name);
}

}  // namespace

const Pass* Registry::FindPass(std::string_view name) const {
  if (const auto pass = std::ranges::find(passes, name, &Pass::name); pass != passes.end())
    return &*pass;
  if (std::ranges::count(pipelines, name, &Pipeline::name) == 0)
    Fail("unknown pass '{}'{}", name, Suggest(name, NamesIn(*this)));
  return nullptr;
}

void Registry::Add(Pass pass) {
  CheckNewName(*this, pass.name);
  Pass::Place& place = pass.place;
  // An engine's selections are one run, which has no inside.
  if (const Pass* neighbour = FindPass(place.neighbour); neighbour && !neighbour->engine.empty())
    place.neighbour = neighbour->engine;
  const auto shares_place = [&](const std::string& step) {
    const Pass* other = FindPass(step);
    return other != nullptr && other->place == place;
  };
  bool is_placed = false;
  for (Pipeline& pipeline : pipelines) {
    std::vector<std::string> steps;
    for (auto step = pipeline.steps.begin(); step != pipeline.steps.end();) {
      const bool is_neighbour = *step == place.neighbour;
      if (is_neighbour && place.is_before) steps.push_back(pass.name);
      do {
        steps.push_back(*step++);
      } while (is_neighbour && step != pipeline.steps.end() && shares_place(*step));
      if (is_neighbour && !place.is_before) steps.push_back(pass.name);
      is_placed |= is_neighbour;
    }
    pipeline.steps = std::move(steps);
  }
  if (!is_placed)
    Fail("{} cannot go beside '{}', which is in no pipeline", pass.name, place.neighbour);
  passes.push_back(std::move(pass));
}

void Registry::Add(Pipeline pipeline) {
  CheckNewName(*this, pipeline.name);
  for (const std::string& step : pipeline.steps) FindPass(step);
  pipelines.push_back(std::move(pipeline));
}

std::vector<Reason> Registry::AllReasons() const {
  std::vector<Reason> reasons(kSharedReasons.begin(), kSharedReasons.end());
  for (const Pass& pass : passes) {
    std::ranges::copy_if(pass.reasons, std::back_inserter(reasons), [&](const Reason& reason) {
      return std::ranges::count(reasons, reason.code, &Reason::code) == 0;
    });
  }
  return reasons;
}

}  // namespace graphopt
