#include "passes/budget/chunks.h"

#include <absl/container/node_hash_map.h>

#include <algorithm>
#include <deque>

#include "ops/entries/common/lanes.h"
#include "passes/budget/chains.h"
#include "passes/budget/unused.h"
#include "rewrite/memory_budget.h"

namespace graphopt {
namespace {

constexpr int64_t kMaxChunks = 32;
// These bound the work, and the calls that chunks add to a graph.
constexpr size_t kMaxSeeds = 256;
constexpr int64_t kMaxAddedCalls = 4000;

// Equal if the rows are known. Otherwise the last takes what remains, at any number of rows.
Shape ChunkLengths(const Size& rows, int64_t chunks) {
  Shape lengths;
  for (int64_t i = 0; i < chunks; ++i) {
    lengths.push_back(rows.is_constant() ? FloorDiv(rows + i, chunks) : FloorDiv(rows, chunks));
  }
  if (!rows.is_constant()) lengths.back() = rows - lengths.front() * (chunks - 1);
  return lengths;
}

// Stages the chunks of one graph's part of a chain.
class Unroller {
 public:
  Unroller(Rewriter& rewriter, const RowChain& chain, const RowChain::Part& part)
      : rewriter_(rewriter),
        graph_(rewriter.graph()),
        chain_(chain),
        part_(part),
        lengths_(ChunkLengths(chain.rows, chain.chunks)) {}

  Args& ChunksOf(ValueId value, int axis) { return chunks_[{value, axis}]; }

  void Run() {
    if (part_.nodes.empty()) return;
    const NodeId anchor = graph_.next(part_.nodes.back());
    for (int64_t chunk = 0; chunk < chain_.chunks; ++chunk) {
      for (const NodeId id : part_.nodes) {
        rewriter_.InsertBefore(anchor, id);
        EmitChunk(id, chunk);
      }
    }
    for (const NodeId id : part_.nodes) {
      if (ViewedOperand(graph_, id)) continue;
      rewriter_.InsertBefore(anchor, id);
      for (const ValueId result : graph_.results(id)) {
        if (part_.wanted_whole.contains(result)) rewriter_.ReplaceWithFresh(result, Whole(result));
      }
      rewriter_.Remove(id);
    }
  }

 private:
  Size LengthOf(ValueId value, int axis, int64_t chunk) const {
    const std::optional<Size> unit = ExactDiv(graph_.type(value).shape[axis], chain_.rows);
    if (!unit) GiveUp("its rows do not divide evenly");
    return *unit * lengths_[chunk];
  }

  Arg Operand(ValueId value, int axis, int64_t chunk) {
    if (axis == RowMap::kWhole) return ToArg(value);
    if (ChunksOf(value, axis).empty()) {
      Shape lengths;
      for (int64_t i = 0; i < chain_.chunks; ++i) lengths.push_back(LengthOf(value, axis, i));
      ChunksOf(value, axis) =
          rewriter_.Emit("split_with_sizes", {ToArg(value), Arg::List(lengths), axis}).items();
    }
    return ChunksOf(value, axis)[chunk];
  }

  Shape ShapeOfChunk(ValueId result, int axis, int64_t chunk) const {
    Shape shape = graph_.type(result).shape;
    if (axis >= 0) shape[axis] = LengthOf(result, axis, chunk);
    return shape;
  }

  bool IsMeanLoss(NodeId id) const {
    return OpName(graph_, id) == "nll_loss_forward" &&
           NodeCall(graph_, id).integer("reduction") == kMeanReduction;
  }

  bool IsMeanOfRows(NodeId id) const {
    return Is(graph_, id, Trait::kMean) && part_.maps.at(id).results.front() == RowMap::kSummed;
  }

  Arg EmitCall(NodeId id, Args args, const Shape& shape) {
    const Op& op = *graph_[id].call->op;
    if (op.layout_kind == LayoutKind::kReshape && !op.is(Trait::kCopy))
      return rewriter_.Reshape(args.front(), shape);
    for (const char* name : {"size", "input_sizes"}) {
      if (const int index = op.schema.Find(name); index >= 0) args[index] = Arg::List(shape);
    }
    if (IsMeanOfRows(id)) {
      const NodeCall call(graph_, id);
      const DType dtype =
          IsNarrow(graph_.result(id)) ? DType::kFloat32 : graph_.type(graph_.result(id)).dtype;
      const bool keeps_rank = shape.size() == call.input().shape.size();
      return rewriter_.Emit("sum.dim_IntList",
                            {args.front(), Arg::List(WorkingAxes(call)), keeps_rank, dtype});
    }
    if (IsMeanLoss(id)) {
      args[op.schema.Find("reduction")] = kSumReduction;
      for (Arg& arg : args) {  // The sum can overflow where the mean would not.
        if (arg.is<Ref>() && rewriter_.tensor(arg).dtype == DType::kFloat16)
          arg = rewriter_.Cast(arg, DType::kFloat32);
      }
    }
    return rewriter_.Emit(op, std::move(args));
  }

  void EmitChunk(NodeId id, int64_t chunk) {
    const RowMap& map = part_.maps.at(id);
    Args args = graph_[id].call->args;
    for (Arg& arg : args) {
      arg.ReplaceRefs([&](Ref ref) {
        return Operand(graph_.operand(id, ref.index), map.operands[ref.index], chunk);
      });
    }
    const ValueId first = graph_.result(id);
    if (map.results.front() == RowMap::kWhole && chunk > 0) return;
    if (MatmulFormOf(graph_, id) != nullptr && sums_.contains(first) && !IsNarrow(first)) {
      const char* op = graph_.type(first).rank() == 2 ? "addmm" : "baddbmm";
      const size_t last = graph_.num_operands(id) - 1;
      sums_[first] = Credited(id, rewriter_.Emit(op, {sums_[first], args[last - 1], args[last]}));
      return;
    }
    uint32_t index = 0;
    EmitCall(id, std::move(args), ShapeOfChunk(first, map.results.front(), chunk))
        .ForEachLeaf([&](const Arg& made) {
          const ValueId result = graph_.result(id, index);
          const int axis = map.results[index++];
          if (rewriter_.tensor(made).shape != ShapeOfChunk(result, axis, chunk))
            GiveUp("a chunk of {} has another shape than it should", TargetOf(graph_[id]));
          Credited(id, made);
          axis >= 0 ? ChunksOf(result, axis).push_back(made) : AddUp(result, made);
        });
  }

  Arg Credited(NodeId id, const Arg& made) {
    if (rewriter_.IsStaged(graph_.producer(ToValue(made))))
      rewriter_.CreditAlone(ToValue(made), graph_[id].label.origin);
    return made;
  }

  bool IsNarrow(ValueId value) const {
    return IsFloat(graph_.type(value).dtype) && ByteWidth(graph_.type(value).dtype) < 4;
  }

  void AddUp(ValueId result, const Arg& term) {
    const auto [sum, is_first] = sums_.try_emplace(result, term);
    if (!is_first) {
      sum->second = rewriter_.Emit("add.Tensor", {sum->second, term});
    } else if (IsNarrow(result)) {
      sum->second = rewriter_.Cast(term, DType::kFloat32);
    }
  }

  // In the order in which the result's axes lie in memory, so that it keeps its strides.
  Arg Concatenate(ValueId result, int axis) {
    const Type& type = graph_.type(result);
    const std::optional<std::vector<int>> order = DenseOrder(type);
    Args chunks = ChunksOf(result, axis);
    if (!order || type.is_contiguous() || rewriter_.facts().storage().IsReturned(result))
      return rewriter_.Emit("cat", {Arg::List(chunks), axis});
    std::vector<int> back(order->size());
    for (int i = 0; i < type.rank(); ++i) back[(*order)[i]] = i;
    for (Arg& chunk : chunks) chunk = rewriter_.Permute(chunk, *order);
    return rewriter_.Permute(rewriter_.Emit("cat", {Arg::List(chunks), back[axis]}), back);
  }

  Arg Whole(ValueId result) {
    const NodeId id = graph_.producer(result);
    const int axis = part_.maps.at(id).results[graph_.result_index(result)];
    if (axis >= 0) return Concatenate(result, axis);
    Term sum(rewriter_, sums_.at(result));
    if (IsMeanLoss(id) && result == graph_.result(id)) sum = sum / sums_.at(graph_.result(id, 1));
    if (IsMeanOfRows(id)) {
      const NodeCall call(graph_, id);
      Size count = 1;
      for (const int working : WorkingAxes(call)) count *= call.input().shape[working];
      sum = sum / count;
    }
    return sum.Cast(graph_.type(result).dtype);
  }

  static constexpr int64_t kMeanReduction = 1, kSumReduction = 2;

  Rewriter& rewriter_;
  const Graph& graph_;
  const RowChain& chain_;
  const RowChain::Part& part_;
  const Shape lengths_;
  absl::node_hash_map<std::pair<ValueId, int>, Args> chunks_;
  absl::flat_hash_map<ValueId, Arg> sums_;
};

// Gives the chunks of the widest value too.
Outcome Unroll(PairEditor& editor, const RowChain& chain, Args& widest) {
  const Graph& graph = editor.forward().graph();
  Unroller forward(editor.forward(), chain, chain.parts[0]);
  forward.Run();
  Unroller backward(editor.backward(), chain, chain.parts[1]);
  std::vector<std::pair<ValueId, ValueId>> links(chain.saved_in_chunks.begin(),
                                                 chain.saved_in_chunks.end());
  std::ranges::sort(links);
  const auto axis_of = [&](ValueId value) {
    const auto found = chain.parts[0].maps.find(graph.producer(value));
    return found == chain.parts[0].maps.end() ? RowMap::kWhole
                                              : found->second.results[graph.result_index(value)];
  };
  for (const auto& [received, sent] : links) {
    for (const Arg& chunk : forward.ChunksOf(sent, axis_of(sent)))
      backward.ChunksOf(received, axis_of(sent)).push_back(editor.Save(chunk));
  }
  widest = forward.ChunksOf(chain.widest, axis_of(chain.widest));
  backward.Run();
  editor.FollowReplacements();
  const Type& type = graph.type(chain.widest);
  return Applied("chunks", fmt::format("this {} of {} is made and used in {} chunks of rows, so "
                                       "that it need not exist whole",
                                       ToString(type), SpellBytes(type.bytes()), chain.chunks));
}

// A chain's chunks stand where its last call did, so what read an earlier one must wait for them.
void RestoreOrder(Rewriter& rewriter) {
  const Graph& graph = rewriter.graph();
  std::vector<NodeId> order;
  SideTable<NodeId, bool> is_placed;
  absl::flat_hash_map<NodeId, std::vector<NodeId>> waiting;
  for (const NodeId next : graph.nodes()) {
    for (std::deque<NodeId> open = {next}; !open.empty(); open.pop_front()) {
      const NodeId id = open.front();
      const auto operands = graph.operands(id);
      const auto missing = std::ranges::find_if(
          operands, [&](ValueId operand) { return !is_placed[graph.producer(operand)]; });
      if (missing != operands.end()) {
        waiting[graph.producer(*missing)].push_back(id);
        continue;
      }
      is_placed[id] = true;
      order.push_back(id);
      if (const auto woken = waiting.extract(id))
        open.insert(open.end(), woken.mapped().begin(), woken.mapped().end());
    }
  }
  rewriter.Reorder(order);
}

// Returns the chunks that have one row each, and are still too large.
std::vector<Seed> RunRound(PassContext& context, const std::vector<Seed>& seeds, double limit,
                           int64_t& room) {
  PairEditor editor(context);
  std::vector<NodeId> replaced;
  std::vector<Seed> large;
  for (const RowChain& chain : FindChains(context, editor, seeds, limit, room)) {
    Args chunks;
    if (!editor.Try(chain.widest, [&] { return Unroll(editor, chain, chunks); })) continue;
    std::ranges::copy(chain.parts[0].nodes, std::back_inserter(replaced));
    if (chain.rows != chain.chunks) continue;
    for (const Arg& chunk : chunks)
      large.push_back(
          {ToValue(chunk), kMaxChunks / chain.chunks, editor.forward().tensor(chunk).rank() - 1});
  }
  if (replaced.empty()) return {};
  RestoreOrder(editor.forward());
  RestoreOrder(editor.backward());
  editor.forward().Sweep([](NodeId) {});  // Brings types up to date with any new strides.
  editor.Finish();
  RemoveUnused(context, replaced);
  const Graph& graph = context.module().graph;
  std::erase_if(large, [&](const Seed& seed) {
    return graph.is_erased(graph.producer(seed.value)) || graph.type(seed.value).bytes() <= limit ||
           seed.max_chunks < 2;
  });
  return large;
}

std::vector<Seed> WidestFirst(const Graph& graph, double limit) {
  std::vector<Seed> seeds;
  for (const NodeId id : graph.nodes()) {
    if (!graph[id].is_call() || ViewedOperand(graph, id)) continue;
    for (const ValueId result : graph.results(id)) {
      if (graph.type(result).bytes() > limit)
        seeds.push_back({result, kMaxChunks, graph.type(result).rank()});
    }
  }
  std::ranges::stable_sort(seeds, std::greater(),
                           [&](const Seed& seed) { return graph.type(seed.value).bytes(); });
  seeds.resize(std::min(seeds.size(), kMaxSeeds));
  return seeds;
}

}  // namespace

// A chain that has its rows both as [B, T] and as [B * T] can be cut only along B. A second round
// cuts each of those chunks along T.
void RunInChunks(PassContext& context, double limit) {
  int64_t room = kMaxAddedCalls;
  for (std::vector<Seed> seeds = WidestFirst(context.module().graph, limit); !seeds.empty();)
    seeds = RunRound(context, seeds, limit, room);
}

}  // namespace graphopt
