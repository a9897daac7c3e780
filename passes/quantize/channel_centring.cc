#include "passes/quantize/channel_centring.h"

#include <absl/container/flat_hash_set.h>

#include <limits>

#include "ops/entries/common/lanes.h"
#include "passes/quantize/calls.h"
#include "passes/quantize/centring.h"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// With fewer elements in a channel, its mean would add more than a quarter to the bytes.
constexpr double kMinSamples = 16;

// The backward of a convolution or a batch norm is linear in its input, and a pooling's reads only
// the shape.
bool IsLinearKernel(const Graph& graph, NodeId id) {
  return HasParameter(graph, id, "groups") || HasParameter(graph, id, "save_mean") ||
         (OpName(graph, id).find("pool") != std::string_view::npos &&
          HasParameter(graph, id, "grad_output"));
}

std::optional<int> AxisOfChannels(const Type& stored, const Type& image) {
  for (int axis = 0; axis < stored.rank(); ++axis) {
    const Size& length = stored.shape[axis];
    const bool is_same = stored.shape == image.shape
                             ? axis == 1
                             : length == image.shape[1] && stored.strides[axis] == image.strides[1];
    if (is_same && stored.numel().Estimate() >= kMinSamples * length.Estimate()) return axis;
  }
  return std::nullopt;
}

}  // namespace

ChannelUses FindChannelUses(const Graph& backward, Tolerance& tolerance,
                            absl::Span<const ValueId> received, const Type& stored) {
  ChannelUses uses;
  absl::flat_hash_set<NodeId> seen;
  for (std::vector<ValueId> open(received.begin(), received.end()); !open.empty();) {
    const ValueId value = open.back();
    open.pop_back();
    for (const Graph::UseId id : backward.uses(value)) {
      const Use& use = backward[id];
      if (tolerance.CancelsChannelOffsets(use.user) &&
          NodeCall(backward, use.user)["input"] == Arg(Ref{use.operand}))
        uses.axis = AxisOfChannels(stored, backward.type(value));
      if (AsksOnlyIfPositive(backward, use)) {
        uses.reads_signs = true;
        continue;
      }
      uses.is_nonlinear |= !IsLinear(backward, use.user) && !IsLinearKernel(backward, use.user);
      if (!tolerance.IsGradient(use.user) && KeepsElementsApart(backward, use.user) &&
          seen.insert(use.user).second)
        std::ranges::copy(backward.results(use.user), std::back_inserter(open));
    }
  }
  return uses;
}

// The codecs keep infinities, and a rectified value has no use for the negative one: it marks
// zeros.
ChannelCentred CentreChannels(const Term& x, int axis, bool is_rectified) {
  std::vector<int> samples = AxisRange(0, x.type().rank());
  samples.erase(samples.begin() + axis);
  const Term wide = WithRoomToCentre(x);
  const Term means = ZeroUnlessFinite(wide.Call("mean.dim", Arg::List(samples), true));
  const Term marked = is_rectified ? wide.Call("threshold", 0, -kInfinity) : wide;
  return {marked - means, means};
}

Term UncentreChannels(Builder& builder, const ChannelCentred& parts, DType dtype,
                      bool is_rectified) {
  const Term rest(builder, parts.rest);
  if (!is_rectified) return Narrowed(rest + parts.means, rest, dtype);
  const double least = dtype == DType::kFloat16 ? 0x1p-24 : std::numeric_limits<float>::min();
  const Term is_zero = rest.Call("eq.Scalar", -kInfinity);
  return Narrowed((rest + parts.means).Call("clamp_min", least), rest, dtype)
      .Call("masked_fill.Scalar", is_zero, 0);
}

}  // namespace graphopt
