#include "passes/budget/step.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "backends/scratch.h"
#include "passes/budget/in_place.h"
#include "passes/budget/steady_weights.h"
#include "passes/quantize/calls.h"

namespace graphopt {
namespace {

using Buffer = TrainingStep::Buffer;
using Index = TrainingStep::Index;
constexpr int kNone = TrainingStep::kNone;

bool IsElementwise(const Graph& graph, NodeId id) {
  return Is(graph, id, Trait::kPointwise) || Is(graph, id, Trait::kCast) ||
         Is(graph, id, Trait::kCopy) || Is(graph, id, Trait::kReadsOnlyShape) ||
         (graph[id].call != nullptr && graph.num_operands(id) == 0);
}

// Whether it scatters into a constant, which a code generator writes straight into the result.
bool ScattersIntoFill(const Graph& graph, NodeId id) {
  const std::string_view target = TargetOf(graph[id]);
  const auto mentions = [&](std::string_view word) { return target.find(word) != target.npos; };
  if (graph.num_operands(id) == 0 || !(mentions("index_put") || mentions("scatter"))) return false;
  const NodeId base = graph.producer(graph.operand(id, 0));
  return graph.num_operands(base) == 0 && IsElementwise(graph, base);
}

// Each once.
TrainingStep::Indices BuffersOf(auto&& values, SideTable<ValueId, Index>& indices) {
  TrainingStep::Indices buffers;
  absl::flat_hash_set<int> seen = {kNone};
  for (const ValueId value : values) {
    if (seen.insert(indices[value].buffer).second) buffers.push_back(indices[value].buffer);
  }
  return buffers;
}

class Reader {
 public:
  Reader(PassContext& context, TrainingStep& step)
      : context_(context),
        step_(step),
        editor_(context),
        forward_(context.module().graph),
        backward_(context.module().backward->graph),
        must_save_(MustSaveCalls(context)) {}

  void Read() {
    for (const NodeId id : forward_.nodes()) ReadForward(id);
    step_.forward_buffers = static_cast<int>(step_.buffers.size());
    step_.forward_calls = static_cast<int>(step_.calls.size());
    step_.codecs.resize(step_.buffers.size());
    ReadLinks();
    FindRepeatable();
    for (const NodeId id : backward_.nodes()) ReadBackward(id);
    ReadGradients();
  }

 private:
  // What a call computes, from values of the forward.
  using Expression = std::pair<const void*, Values>;
  static const void* KeyOf(const Node& node) {
    return node.call != nullptr ? static_cast<const void*>(node.call) : node.syntax;
  }

  Buffer& BufferOf(ValueId value) { return step_.buffers[step_.of_forward[value].buffer]; }

  void AddNode(const Graph& graph, NodeId id, SideTable<ValueId, Index>& indices,
               Storage& storage) {
    const bool is_call = graph[id].is_call() || id == graph.last();
    ValueId viewed = ViewedOperand(graph, id);
    // A view of a value whose type is unknown stands for the buffer that this lacks.
    if (viewed && indices[viewed].buffer == kNone) viewed = {};
    TrainingStep::Call call{.node = id, .is_pure = EffectsOf(graph, id).is_pure()};
    for (const ValueId result : graph.results(id)) {
      if (viewed || !graph.type(result).is_tensor()) {
        indices[result] = viewed ? Index(indices[viewed]) : Index();
        continue;
      }
      call.makes.push_back(indices[result].buffer = static_cast<int>(step_.buffers.size()));
      step_.buffers.push_back({.value = result,
                               .maker = is_call ? static_cast<int>(step_.calls.size()) : kNone,
                               .bytes = is_call ? graph.type(result).bytes() : 0,
                               .is_written = storage.IsWritten(result)});
    }
    if (!is_call || (viewed && call.is_pure)) return;
    const int skipped = step_.is_fused && call.is_pure && ScattersIntoFill(graph, id);
    call.reads = BuffersOf(graph.operands(id) | std::views::drop(skipped), indices);
    for (const uint32_t position : OverwritableOperands(graph, id))
      call.overwritable.push_back(indices[graph.operand(id, position)].buffer);
    call.seconds = context_.backend().Price(graph, id).seconds;
    call.scratch = ScratchBytes(context_.backend(), graph, id);
    call.fuses_into_readers = step_.is_fused && call.makes.size() == 1 && IsElementwise(graph, id);
    call.fuses_operands =
        step_.is_fused && (IsElementwise(graph, id) || Is(graph, id, Trait::kReduction) ||
                           OpName(graph, id) == "gather");
    call.is_reduction = Is(graph, id, Trait::kReduction);
    const auto is_costly = [&](int read) {
      const int maker = step_.buffers[read].maker;
      return maker != kNone && step_.calls[maker].is_costly;
    };
    call.is_costly =
        call.fuses_into_readers && graph.type(graph.result(id)).device == "cpu" &&
        (IsOneOf(graph, id, {"sigmoid", "tanh"}) || std::ranges::any_of(call.reads, is_costly));
    step_.calls.push_back(std::move(call));
  }

  void ReadForward(NodeId id) {
    if (id == forward_.last()) return;
    const size_t calls = step_.calls.size();
    AddNode(forward_, id, step_.of_forward, editor_.forward().facts().storage());
    if (!forward_[id].is_call()) return;
    Repetition repetition = must_save_.contains(id)
                                ? Repetition{.obstacle = "is marked as one that must be saved"}
                                : RepetitionOf(context_, id);
    const bool is_view = step_.calls.size() == calls;
    if (repetition.results > 0 && repetition.call == nullptr)
      expressions_.try_emplace({KeyOf(forward_[id]), repetition.operands}, id);
    if (!is_view) {
      step_.calls.back().sources = BuffersOf(repetition.operands, step_.of_forward);
      step_.repetitions.push_back(std::move(repetition));
    } else if (repetition.results == 0 || repetition.operands.size() > 1) {
      // The backward could not get from the buffer to this view, so it may rely on neither.
      if (const int buffer = step_.of_forward[forward_.result(id)].buffer; buffer != kNone)
        step_.buffers[buffer].is_written = true;
    }
  }

  void ReadLinks() {
    const std::vector<Link> links = editor_.Links();
    const size_t results = forward_.num_operands(forward_.last()) - links.size();
    for (const ValueId result : forward_.operands(forward_.last()) | std::views::take(results)) {
      if (step_.of_forward[result].buffer != kNone) BufferOf(result).is_held = true;
    }
    for (const Link& link : links) {
      step_.of_backward[link.received] = step_.of_forward[link.sent];
      step_.in_backward[link.sent] = link.received;
      in_forward_[link.received] = link.sent;
      if (step_.of_forward[link.sent].buffer == kNone) continue;
      BufferOf(link.sent).is_saved = true;
      // Nor can the backward stand in for the forward with a value of another layout.
      BufferOf(link.sent).is_written |=
          editor_.MayChange(link) || &forward_.type(link.sent) != &backward_.type(link.received);
    }
  }

  // The caller may write to whatever of its own the backward does not need.
  void FindRepeatable() {
    const std::vector<bool> is_steady = FindSteadyWeights(context_.module(), step_);
    for (int index = 0; index < step_.forward_buffers; ++index) {
      Buffer& buffer = step_.buffers[index];
      const bool is_given =
          forward_[forward_.producer(buffer.value)].kind() == NodeKind::kPlaceholder;
      buffer.can_keep = buffer.is_saved || (!buffer.is_held && (!is_given || is_steady[index]));
    }
    const auto is_available = [&](int index) {
      const Buffer& source = step_.buffers[index];
      return !source.is_written && (source.can_keep || source.can_repeat);
    };
    for (int index = 0; index < step_.forward_calls; ++index) {
      const TrainingStep::Call& call = step_.calls[index];
      const bool has_sources = std::ranges::all_of(call.sources, is_available);
      for (const int made : call.makes) {
        Buffer& buffer = step_.buffers[made];
        buffer.can_repeat = has_sources && !buffer.is_written &&
                            forward_.result_index(buffer.value) < step_.repetitions[index].results;
        // What a kernel allocates for a result that the caller gets, it allocates afresh.
        if (buffer.is_held) step_.calls[index].overwritable.clear();
      }
    }
  }

  // Takes the node for the forward's equal one, if there is one whose results are not saved.
  bool AddRecomputation(NodeId id) {
    Expression expression{KeyOf(backward_[id]), {}};
    for (const ValueId operand : backward_.operands(id))
      expression.second.push_back(in_forward_[operand]);
    const auto found = expressions_.find(expression);
    if (found == expressions_.end()) return false;
    const NodeId original = found->second;
    const bool is_view = static_cast<bool>(ViewedOperand(forward_, original));
    Storage& storage = editor_.backward().facts().storage();
    const auto stands_for = [&](ValueId recomputed, ValueId value) {
      if (&backward_.type(recomputed) != &forward_.type(value) ||
          step_.of_forward[value].buffer == kNone)
        return false;
      const Buffer& buffer = BufferOf(value);
      return is_view || (buffer.can_repeat && !buffer.is_saved && !step_.in_backward[value] &&
                         !storage.IsWritten(recomputed));
    };
    if (!std::ranges::equal(backward_.results(id), forward_.results(original), stands_for))
      return false;
    for (const ValueId recomputed : backward_.results(id)) {
      const ValueId value = forward_.result(original, backward_.result_index(recomputed));
      in_forward_[recomputed] = value;
      step_.of_backward[recomputed] = step_.of_forward[value];
      if (is_view) continue;
      step_.in_backward[value] = recomputed;
      step_.calls[BufferOf(value).maker].recomputation = id;
    }
    return true;
  }

  void ReadBackward(NodeId id) {
    const Node& node = backward_[id];
    if (node.kind() == NodeKind::kPlaceholder && in_forward_[backward_.result(id)]) return;
    if (node.is_call() && backward_.num_results(id) > 0 && AddRecomputation(id)) return;
    AddNode(backward_, id, step_.of_backward, editor_.backward().facts().storage());
    if (node.kind() != NodeKind::kPlaceholder) return;
    const ValueId tangent = backward_.result(id);
    if (!backward_.type(tangent).is_tensor()) return;
    step_.buffers.back().bytes = backward_.type(tangent).bytes();
    step_.buffers.back().is_held = true;
  }

  void ReadGradients() {
    const std::vector<NodeId> inputs = Placeholders(forward_);
    const Args& gradients = backward_[backward_.last()].syntax->args.front().items();
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].is<Ref>()) continue;
      const Type& gradient =
          backward_.type(backward_.operand(backward_.last(), gradients[i].get<Ref>().index));
      const Type& input = forward_.type(forward_.result(inputs[i]));
      if (gradient.shape == input.shape && !SameStrides(gradient, input))
        step_.handover = std::max(step_.handover, gradient.bytes());
    }
  }

  PassContext& context_;
  TrainingStep& step_;
  PairEditor editor_;
  const Graph &forward_, &backward_;
  const absl::flat_hash_set<NodeId> must_save_;
  absl::flat_hash_map<Expression, NodeId> expressions_;
  SideTable<ValueId, ValueId> in_forward_;
};

}  // namespace

TrainingStep::TrainingStep(PassContext& context)
    : is_fused(context.backend().behaviour.fuses_pointwise) {
  Reader(context, *this).Read();
  FindReaders();
}

void TrainingStep::FindReaders() {
  last_readers.assign(forward_buffers, 0);
  first_readers.assign(forward_buffers, kNever);
  for (int index = 0; index < std::ssize(calls); ++index) {
    for (const int read : calls[index].reads) {
      if (index < forward_calls) {
        last_readers[read] = index;
      } else if (in_forward(read)) {
        first_readers[read] = std::min(first_readers[read], index);
      }
    }
  }
}

Plan TrainingStep::PresentPlan() const {
  Plan plan(forward_buffers);
  for (int index = 0; index < forward_buffers; ++index) {
    const Buffer& buffer = buffers[index];
    plan[index] = buffer.can_repeat && !buffer.is_saved ? Carry::kRecompute : Carry::kKeep;
  }
  return plan;
}

}  // namespace graphopt
