#include "pass/registry.h"

#include <algorithm>

#include "io/scanner.h"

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
  const auto twin = std::ranges::find(registry.passes, name, &Pass::name);
  const bool is_plugins = twin != registry.passes.end() && !twin->plugin.empty();
  Fail("duplicate name: {} already has a pass, a pipeline or an option '{}'",
       is_plugins ? twin->plugin : "graphopt", name);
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
  for (Pipeline& pipeline : pipelines | std::views::filter(&Pipeline::takes_plugins)) {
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

const std::vector<Option>& GlobalOptions() {
  static const auto* const kOptions = new std::vector<Option>{
      {"passes", "default", "The passes and pipelines to run, with commas between them"},
      {"until", "post_grad", "The stage to stop in", {kStageNames.begin(), kStageNames.end()}},
      {"training", false, "Turn a graph into a forward/backward pair"},
      {"target", "auto",
       "The machine to optimize for, by name or file; auto follows the inputs' device"},
      {"gpu_target", "sm_90", "What auto means for inputs on a GPU; PyTorch detects it"},
      {"target_folder", "", "Where to look for a target's NAME.yaml before the built-in ones"},
      {"tuning_table", "", "A file of measured decisions and matmul settings"},
      {"profit",
       "estimate",
       "Apply a legal rewrite where the cost model says it pays, or always",
       {"estimate", "always"}},
      {"assume_fusion", false, "A code generator, such as Inductor, will fuse what is left"},
      {"assume_folding", false, "The host computes once what depends on frozen weights alone"},
      {"assume_tf32", false, "A GPU multiplies float32 as TF32; PyTorch detects it"},
      {"assume_torch_compile", false,
       "The host guards the traced sizes, and gives an unused result a gradient of zeros"},
      {"max_memory_growth", 0.03,
       "By how much of its peak batching may raise a post-grad graph's memory"},
      {"max_rounds", int64_t{8}, "How often a repeating pipeline may run"},
      {.name = "rewrite_limit",
       .fallback = int64_t{-1},
       .help = "Stop rewriting after so many, to find a culprit; -1 is no limit",
       .may_be_negative = true},
      {"verify_each", false, "Verify the graph after each pass, not only after the last"},
      {"provenance", true, "Record which rules made each node, and keep that in the file"},
      {"dump_passes", false, "Add the graph after each pass that changed it to the artifacts"},
      {"strict", false, "Inside PyTorch, raise an internal error instead of warning of it"},
  };
  return *kOptions;
}

}  // namespace graphopt
