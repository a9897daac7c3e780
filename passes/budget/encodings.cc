#include "passes/budget/encodings.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "passes/memory/pack_masks.h"
#include "passes/quantize/activation_quantization.h"
#include "passes/quantize/calls.h"
#include "pipeline/registry.h"

namespace graphopt {
namespace {

using Encoding = TrainingStep::Encoding;
constexpr std::string_view kFp8Pass = "activation_quantization";

// So that it reads its own options, and its remarks and numerics are its own.
auto RunAsFp8Pass(PassContext& context) {
  absl::Cleanup restore = [&context, running = context.selections()] {
    context.SetRunning(running);
  };
  context.SetRunning({context.registry().FindPass(kFp8Pass)});
  return restore;
}

std::optional<Encoding> ExactEncoding(const Graph& backward, ValueId received) {
  const Type& type = backward.type(received);
  if (type.dtype == DType::kBool) return Encoding::kBits;
  for (const Graph::UseId use : backward.uses(received)) {
    if (!AsksOnlyIfPositive(backward, backward[use])) return std::nullopt;
  }
  return IsFloat(type.dtype) ? std::optional(Encoding::kSigns) : std::nullopt;
}

void OfferBits(PassContext& context, TrainingStep& step, const std::vector<int>& link_counts) {
  PairEditor editor(context);
  for (const Link& link : editor.Links()) {
    const int index = step.of_forward[link.sent].buffer;
    if (index == TrainingStep::kNone || link_counts[index] > 1) continue;
    TrainingStep::Buffer& buffer = step.buffers[index];
    const std::optional<Encoding> encoding =
        ExactEncoding(editor.backward().graph(), link.received);
    if (!encoding || buffer.is_written || buffer.bytes == 0) continue;
    const std::optional<Codec> codec =
        MeasureCodec(editor, [&] { return SaveAsBits(editor, link); });
    if (!codec) continue;
    buffer.encoding = encoding;
    step.codecs[index] = *codec;
  }
}

// A buffer goes only if all its saved views do.
void OfferQuantized(PassContext& context, TrainingStep& step, std::vector<int> link_counts) {
  const auto running = RunAsFp8Pass(context);
  for (const auto& [sent, codec] : OfferFp8(context)) {
    absl::flat_hash_set<int> counted;
    for (const ValueId value : sent) {
      const int index = step.of_forward[value].buffer;
      TrainingStep::Buffer& buffer = step.buffers[index];
      if (buffer.encoding) continue;
      if (--link_counts[index] == 0) buffer.encoding = Encoding::kFp8;
      if (!counted.insert(index).second) continue;
      Codec& sum = step.codecs[index];
      sum = {sum.bytes + codec.bytes, sum.seconds + codec.seconds,
             sum.encoding_bytes + codec.encoding_bytes, sum.decoding_bytes + codec.decoding_bytes};
    }
  }
}

}  // namespace

bool AllowsFp8(const PassContext& context) { return context.settings().Get<bool>(kFp8Pass); }

void OfferEncodings(PassContext& context, TrainingStep& step) {
  const Module& module = context.module();
  std::vector<int> link_counts(step.forward_buffers);
  for (size_t i = 0; i < module.backward->saved.size(); ++i) {
    const int index = step.of_forward[module.saved_value(i)].buffer;
    if (index != TrainingStep::kNone) ++link_counts[index];
  }
  if (context.settings().Get<bool>("pack_masks")) OfferBits(context, step, link_counts);
  if (AllowsFp8(context)) OfferQuantized(context, step, std::move(link_counts));
}

void Encode(PassContext& context, TrainingStep& step, const Timeline& timeline) {
  const auto encoding_of = [&](ValueId sent) -> std::optional<Encoding> {
    const int index = step.of_forward[sent].buffer;
    if (index == TrainingStep::kNone || timeline.journeys[index].carry != Carry::kEncode) return {};
    return step.buffers[index].encoding;
  };
  if (AllowsFp8(context)) {
    const auto running = RunAsFp8Pass(context);
    const size_t remarks = context.remarks().size();
    SaveInFp8(context, [&](ValueId sent) { return encoding_of(sent) == Encoding::kFp8; });
    const Graph& graph = context.module().graph;
    if (context.remarks().size() == remarks) {
      context.Report(context.pass(), graph[graph.last()].label,
                     Missed(kUnprofitable, "the fastest plan within memory_budget is lossless"));
    }
  }
  PairEditor editor(context);
  for (const Link& link : editor.Links()) {
    if (encoding_of(link.sent).value_or(Encoding::kFp8) != Encoding::kFp8)
      editor.Try(link.sent, [&] { return SaveAsBits(editor, link); });
  }
  editor.Finish();
}

}  // namespace graphopt
