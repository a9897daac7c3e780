#include "formats/yaml.h"
#include "pipeline/registry.h"
#include "rewrite/memory_budget.h"
#include "rewrite/op_set.h"
#include "rules/load.h"

namespace graphopt {
namespace {

bool IsFile(std::string_view value) { return !IsInlineYaml(value); }
bool IsTargetFile(std::string_view value) { return IsFile(value) && !IsTargetName(value); }

}  // namespace

const std::vector<Option>& GlobalOptions() {
  static const auto* const kOptions = new std::vector<Option>{
      {"passes", "default", "The passes and pipelines to run, with commas between them"},
      {"until", "post_grad", "The stage to stop in", {kStageNames.begin(), kStageNames.end()}},
      {"training", false, "Turn a graph into a forward/backward pair"},
      {.name = "legalize",
       .fallback = "",
       .help = "Leave only these ops: core_aten, a file of names, or names with commas",
       .is_path = IsOpSetFile},
      {.name = "target",
       .fallback = "auto",
       .help = "The machine to optimize for, by name or file; auto follows the inputs' device",
       .is_path = IsTargetFile},
      {.name = "gpu_target",
       .fallback = "sm_90",
       .help = "What auto means for inputs on a GPU; PyTorch detects it",
       .is_path = IsTargetFile},
      {.name = "target_folder",
       .fallback = "",
       .help = "Where to look for a target's NAME.yaml before the built-in ones",
       .is_path = IsFile},
      {.name = "tuning_table",
       .fallback = "",
       .help = "A file of measured decisions and matmul settings",
       .is_path = IsFile},
      {.name = "memory_budget",
       .fallback = "",
       .help = "The most that a training step may allocate: 6GB, a fraction such as 0.4, or min",
       .check = [](std::string_view text) { MemoryBudget::Parse(text); }},
      {.name = "rules",
       .fallback = "",
       .help = "Files of your own rewrite rules, with commas between them",
       .is_path = rules::IsPath,
       .is_list = true},
      {"profit",
       "estimate",
       "Apply a legal rewrite where the cost model says it pays, or always",
       {"estimate", "always"}},
      {"assume_fusion", false, "A code generator, such as Inductor, will fuse what is left"},
      {"assume_folding", false, "What depends only on frozen weights will be constant-folded"},
      {"assume_tf32", false, "A GPU multiplies float32 as TF32; PyTorch detects it"},
      {"assume_torch_compile", false,
       "As under torch.compile, sizes are guarded and unused results get zero gradients"},
      {"max_memory_growth", 0.03,
       "The fraction by which batching may raise a post-grad graph's peak memory"},
      {"max_rounds", int64_t{8}, "The most iterations of a repeating pipeline"},
      {.name = "rewrite_limit",
       .fallback = int64_t{-1},
       .help = "Stop after this many rewrites, for bisecting; -1 is no limit",
       .may_be_negative = true},
      {"verify_each", false, "Verify the graph after each pass, not only after the last"},
      {"provenance", true, "Record which rules made each node, and keep that in the file"},
      {"dump_passes", false, "Add the graph after each pass that changed it to the artifacts"},
      {"strict", false, "Inside PyTorch, raise an internal error instead of warning of it"},
  };
  return *kOptions;
}

}  // namespace graphopt
