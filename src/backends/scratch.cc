// The rules follow what PyTorch's profiler shows each kernel to allocate.
#include "backends/scratch.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "analysis/node_call.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// The CPU kernels that make temporaries like their first operand, and how many.
constexpr auto kTemporaries = std::to_array<std::pair<std::string_view, double>>({
    {"aten._fused_rms_norm.default", 1},
    {"aten._safe_softmax.default", 0.25},
    {"aten.binary_cross_entropy_with_logits.default", 2},
    {"aten.logsumexp.default", 1},
    {"aten.mse_loss.default", 1},
    {"aten.native_batch_norm_backward.default", 1},
    {"aten.native_dropout.default", 1},
});

constexpr double kCublasWorkspace = 32 << 20, kMaxPartialSums = 48 << 20, kLongSum = 256;
// The block is AVX-512's, so that a plan holds on any CPU. AVX2's is half as wide.
constexpr double kChannelBlock = 16, kImageChannels = 4;

// A CPU's loop first casts its operands to the dtype that it computes in.
double BytesOfCasts(const Graph& graph, NodeId node) {
  const DType dtype = graph.type(graph.result(node)).dtype;
  const Schema& schema = graph[node].call->op->schema;
  const bool selects =
      schema.Find("condition") >= 0 || (schema.Find("mask") >= 0 && schema.Find("value") >= 0);
  if (dtype == DType::kBool || Is(graph, node, Trait::kCast)) return 0;
  double bytes = 0;
  for (const ValueId operand : graph.operands(node)) {
    const Type& type = graph.type(operand);
    if (type.dtype != dtype && !(selects && type.dtype == DType::kBool))
      bytes += type.bytes() / ByteWidth(type.dtype) * ByteWidth(dtype);
  }
  return bytes;
}

struct Convolution {
  Convolution(const Graph& graph, NodeId node)
      : call(graph, node),
        is_backward(call.has("grad_output")),
        is_strided(
            std::ranges::any_of(call.sizes("stride"), [](const Size& each) { return each != 1; })),
        input(call.tensor("input")),
        weight(call.tensor("weight")),
        output(is_backward ? call.tensor("grad_output") : graph.type(graph.result(node))) {}

  const NodeCall call;
  const bool is_backward, is_strided;
  const Type &input, &weight, &output;
};

// Of one group.
double PatchBytes(const Convolution& convolution) {
  const auto& [call, is_backward, is_strided, input, weight, output] = convolution;
  const Type& positions = call.flag("transposed") ? input : output;
  const double patch = weight.numel().Estimate() / weight.shape[0].Estimate();
  const bool are_pixels = patch == weight.shape[1].Estimate() && !is_strided;
  return are_pixels ? 0 : positions.bytes() / positions.shape[1].Estimate() * patch;
}

double BytesInBlocks(const Type& type) {
  const double channels = type.shape[1].Estimate();
  return type.bytes() / channels * std::ceil(channels / kChannelBlock) * kChannelBlock;
}

// oneDNN copies the weight to a blocked layout, and the rest too unless its channels are last.
double BytesOfReorders(const Backend& backend, const Convolution& convolution) {
  const auto& [call, is_backward, is_strided, input, weight, output] = convolution;
  if (input.rank() == 4 && (backend.behaviour.picks_layouts || SuggestsChannelsLast(input)))
    return is_backward ? 2 * weight.bytes() : weight.bytes();
  // An image's few channels are read as they are, unless they get a gradient.
  const bool is_image = input.shape[1].Estimate() <= kImageChannels &&
                        !(is_backward && call["output_mask"].items().front() == Arg(true));
  const double in = is_image ? input.bytes() : BytesInBlocks(input), out = BytesInBlocks(output);
  if (is_strided && call.flag("transposed")) return 2 * out;
  if (is_backward) {
    // With groups, the weight's gradient may come from the patches of one sample at a time.
    const double patches =
        call["groups"] == Arg(1) ? 0 : PatchBytes(convolution) / input.shape[0].Estimate();
    return in + std::max({out, is_strided ? in : 0, patches});
  }
  return std::max(in + weight.bytes() + out - output.bytes(), out);
}

double BytesOfConvolution(const Backend& backend, const Convolution& convolution) {
  if (convolution.output.bytes() == 0 || convolution.weight.bytes() == 0) return 0;
  const double reorders = BytesOfReorders(backend, convolution);
  // oneDNN takes 16-bit floats on some CPUs only. Without it, the whole batch is cut into patches.
  return convolution.input.dtype == DType::kFloat32 ? reorders
                                                    : std::max(reorders, PatchBytes(convolution));
}

bool CopiesOperand(const Op& op, const Type& operand) {
  if (op.matmul) return operand.rank() == 2 && std::ranges::count(operand.strides, Size(0)) > 0;
  const auto mentions = [&](const char* word) { return op.name.find(word) != std::string::npos; };
  return (mentions("softmax") || mentions("layer_norm")) && !operand.is_contiguous();
}

}  // namespace

double ScratchBytes(const Backend& backend, const Graph& graph, NodeId node) {
  if (graph.num_operands(node) == 0 || graph.num_results(node) == 0) return 0;
  const Op* op = graph[node].call != nullptr ? graph[node].call->op : nullptr;
  const Type& first = graph.type(graph.operand(node, 0));
  const bool is_on_cpu = first.is_tensor() && first.device == "cpu";
  if (op != nullptr && (op->name == "convolution" || op->name == "convolution_backward"))
    return is_on_cpu ? BytesOfConvolution(backend, {graph, node}) : 0;
  // It may copy the gradient, and on a GPU adds up the query's in float32.
  if (op != nullptr && op->name.starts_with("_scaled_dot_product") &&
      op->name.ends_with("backward"))
    return first.bytes() * (1 + (is_on_cpu ? 0 : 1 + 4.0 / ByteWidth(first.dtype)));
  if (op != nullptr && op->matmul && first.device.starts_with("cuda")) return kCublasWorkspace;
  if (backend.behaviour.fuses_pointwise && (op == nullptr || !op->flops)) return 0;
  const std::string_view target = TargetOf(graph[node]);
  for (const auto& [name, count] : kTemporaries) {
    if (target.ends_with(name)) return is_on_cpu ? count * first.bytes() : 0;
  }
  if (op == nullptr) return 0;
  // A GPU's sum down columns stages its blocks' partial sums.
  if (op->is(Trait::kSum) && !is_on_cpu &&
      graph.type(graph.result(node)).bytes() * kLongSum < first.bytes())
    return std::min(3 * first.bytes(), kMaxPartialSums);
  if (op->is(Trait::kMean) && is_on_cpu && ByteWidth(first.dtype) == 2)
    return 2 * first.bytes();  // A copy in float32.
  if (op->is(Trait::kPointwise) || op->is(Trait::kSum))
    return is_on_cpu ? BytesOfCasts(graph, node) : 0;
  double bytes = 0;
  for (const ValueId operand : graph.operands(node)) {
    if (CopiesOperand(*op, graph.type(operand))) bytes += graph.type(operand).bytes();
  }
  return bytes;
}

}  // namespace graphopt
