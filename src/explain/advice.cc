#include "explain/advice.h"

#include <algorithm>
#include <array>
#include <utility>

namespace graphopt {

std::string_view AdviceFor(std::string_view code) {
  using Entry = std::pair<std::string_view, std::string_view>;
  static constexpr auto kAdvice = std::to_array<Entry>({
      {"unprofitable",
       "The cost model expects no gain at these sizes on this target. To measure for yourself, set "
       "profit=always."},
      {"tuned-off", "Remove its line from the table, and graphopt.tune measures it again."},
      {"needs-memory", "Raise max_memory_growth, if there is memory to spare."},
      {"not-provable",
       "Give the sizes or types that are missing: make the axis static, or narrow its range."},
      {"unknown-arguments",
       "Nothing moves across this call. Drop the unusual argument, such as out=, or declare the "
       "call's effects."},
      {"type-changes",
       "Give the operands one dtype and device before this line, and leave out empty ones."},
      {"strides-visible",
       "Write reshape for view there, or call contiguous() just before the layout is seen."},
      {"copy-observable",
       "Write out of place, or return another tensor, and the copy can go. One for an unknown op "
       "or for autograd must stay."},
      {"identity-observable", "Pass or return the tensor itself, and not this view of it."},
      {"stops-gradient",
       "This call decides where gradients flow. If that is not meant, move it out of no_grad, or "
       "write out of place."},
      {"operand-written",
       "Write out of place, or move the write or the unknown op after these calls."},
      {"result-written", "Write out of place, so that both uses can share one result."},
      {"both-returned",
       "If the caller never writes to them, compute it once and return that twice."},
      {"not-independent",
       "Siblings must not wait for each other. If a write or an unknown op is named, move it from "
       "between them, or write out of place."},
      {"writes-in-place",
       "Use the form that returns a new tensor: inplace=False, or y = y + x for y += x."},
      {"alias-observable",
       "Write out of place, or clone() the result where it need not share storage."},
      {"gradient-paths-differ",
       "Siblings must feed the same outputs, through known ops. Try computing the loss inside the "
       "graph."},
      {"autocast", "Cast the operands yourself, and call the product outside autocast."},
      {"zero-coefficient", "Leave out the term that is multiplied by zero."},
      {"narrow-sums", "Run this layer in float32, or leave the cat."},
      {"no-backward", "Add --training, or capture with training=True."},
      {"too-small", "Lower the pass's size_in_mb to include it."},
      {"size-undecided",
       "Give the symbolic size a lower bound, or set the pass's if_undecided=apply."},
      {"excluded", "Change the pass's options to take it."},
      {"target-lacks", "Choose a target that has the feature: `graphopt targets` lists them."},
      {"needs-gradient", "Run the model under torch.no_grad(), or freeze its weights."},
      {"unaligned", "Pad the layer's features to a multiple of 16."},
      {"statistic", "It is small beside what it scales, so leave it."},
      {"needs-precision",
       "Rounding it would spoil the gradient. To free it, put this layer under activation "
       "checkpointing."},
      {"unknown-use",
       "Only ops that graphopt knows may read a rounded value. To free it, put this layer under "
       "activation checkpointing."},
      {"written", "Write out of place, so that the saved value stays as it was made."},
      {"frees-nothing",
       "An input or a weight needs no remedy. For a view, see why the value that it views stays."},
  });
  const auto* found = std::ranges::find(kAdvice, code, &Entry::first);
  return found == kAdvice.end() ? "" : found->second;
}

}  // namespace graphopt
