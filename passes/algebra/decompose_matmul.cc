// Turns a matmul that memory limits, not arithmetic, into a multiply and a sum.
//
//   before:  y = mm(a, b)             after:  p = mul(unsqueeze(a, 2), b)
//                                             y = sum(p, [1])
//
// A matmul is memory-bound if one of its three sizes is 1, or if it is very tall and two of its
// sizes are small. It covers mm, bmm, addmm and baddbmm.
//
// Legal:    outside autocast. 16-bit operands are widened, so that they accumulate in fp32.
// Pays:     when a code generator fuses the two with their neighbours (`assume_fusion`); on stock
//           kernels by the cost model, which favours large batches of small matmuls with long
//           rows.
// Numerics: reassociating.
#include "passes/algebra/decompose_matmul.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kAutocast{"autocast",
                           "Autocast would cast the matmul, but not a multiply and a sum.",
                           "Cast the operands yourself, and call the matmul outside autocast."};
constexpr Reason kZeroCoefficient{"zero-coefficient",
                                  "A multiply by zero would not ignore NaN, as the matmul does.",
                                  "Leave out the term that is multiplied by zero."};

// Matmuls that were estimated to gain less than this have measured slower.
constexpr double kMargin = 1.3;
constexpr std::string_view kName = "decompose_matmul";

// All the terms of the matmul. If the operands share more than one index, that is the last but one.
Term Terms(const Term& left, const Term& right) {
  const int rank = left.type().rank();
  if (left.type().shape.back() == 1) return left * right;
  return left.Call("unsqueeze", rank) * (rank == 2 ? right : right.Call("unsqueeze", 1));
}

// Matmuls of one size with an operand in one storage. A code generator runs their multiplies in one
// loop, so all the results are live at once, where a library call's is used while in the cache.
class Siblings {
 public:
  explicit Siblings(Unit& unit) : unit_(unit) {
    for (const NodeId id : unit.graph.nodes()) {
      if (!IsLoweredMatmul(unit.graph, id)) continue;
      for (const int side : {1, 2}) ++counts_[KeyOf(id, side)];
    }
  }

  double BytesBeside(NodeId matmul) {
    const int count = std::max({counts_[KeyOf(matmul, 1)], counts_[KeyOf(matmul, 2)], 1});
    return (count - 1) * BytesOf(matmul);
  }

 private:
  using Key = std::pair<uint32_t, double>;

  double BytesOf(NodeId matmul) const {
    return unit_.graph.type(unit_.graph.result(matmul)).bytes();
  }
  // The operands are the last two operands.
  Key KeyOf(NodeId matmul, int from_end) {
    const ValueId operand =
        unit_.graph.operand(matmul, unit_.graph.num_operands(matmul) - from_end);
    return {unit_.facts.storage().Root(operand).index, BytesOf(matmul)};
  }

  Unit& unit_;
  absl::flat_hash_map<Key, int> counts_;
};

Outcome Decompose(Rewriter& rewriter, NodeId id, std::optional<Siblings>& fused) {
  const Graph& graph = rewriter.graph();
  const MatmulForm& form = *MatmulFormOf(graph, id);
  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const bool adds = call.has("beta");
  const Arg &left = call[form.left], &right = call[form.right];
  if (!IsMemoryBound(rewriter.tensor(left), rewriter.tensor(right), rewriter.context())) return {};

  const DType dtype = rewriter.tensor(left).dtype;
  if (graph[id].has_recorded_types && !IsFloat(dtype)) GiveUp("it may truncate its coefficients");
  if (call.mode().autocast)
    return Missed(kAutocast, "autocast would not cast a multiply and a sum");
  // A coefficient of zero makes the matmul ignore NaN, yet still give a gradient.
  if (adds && (call.number("alpha") == 0 ||
               (call.number("beta") == 0 && call.tensor("self").requires_grad))) {
    return Missed(kZeroCoefficient, "an operand is multiplied by zero");
  }
  // Widening one operand widens the terms. A single term is rounded once anyway.
  const bool sums = rewriter.tensor(left).shape.back() != 1;
  const DType accumulator =
      IsFloat(dtype) && (sums || adds) ? std::max(dtype, DType::kFloat32) : dtype;
  const Term terms = Terms(Term(rewriter, left).Cast(accumulator), {rewriter, right});
  // Without a dtype, a sum would widen integers.
  Arg result = sums ? terms.Call("sum.dim_IntList", Arg::List({-2}), false,
                                 IsFloat(dtype) ? Arg() : Arg(dtype))
                    : terms;
  if (adds && call.number("alpha") != 1)
    result = rewriter.Emit("mul.Tensor", {result, call["alpha"]});
  if (adds && call.number("beta") != 0)
    result = rewriter.Emit("add.Tensor", {result, call["self"], call["beta"]});
  rewriter.Replace(graph.result(id), rewriter.Cast(result, dtype));
  PassContext& context = rewriter.context();
  const Policy policy = context.policies().Judge(context.pass().name, graph, id);
  if (policy == Policy::kNever) return TunedOff();
  if (policy == Policy::kAlways || context.option<bool>("assume_fusion"))
    return Applied("memory-bound");
  if (fused && fused->BytesBeside(id) > context.target().cache_bytes) {
    return Missed(kUnprofitable, "it would be fused with siblings that overflow the cache");
  }
  CostChange change = rewriter.Estimate();
  change.added += context.backend().PriceRaggedRows(graph, graph.producer(ToValue(terms)));
  if (change.added.seconds * kMargin < change.removed.seconds) return Applied("memory-bound");
  return Missed(kUnprofitable, "{}{}", change.ToString(),
                change.pays() ? ", too small a gain to rely on" : "");
}

void Run(PassContext& context) {
  for (Unit& unit : context.units()) {
    std::optional<Siblings> fused;
    if (context.backend().behaviour.fuses_pointwise) fused.emplace(unit);
    Rewriter rewriter(context, unit);
    rewriter.Sweep([&](NodeId id) {
      if (!IsLoweredMatmul(unit.graph, id)) return;
      rewriter.Try(context.pass(), id, [&] { return Decompose(rewriter, id, fused); });
    });
  }
}

}  // namespace

bool IsMemoryBound(const Type& left, const Type& right, const PassContext& context) {
  const int rank = left.rank();
  const std::array sizes = {left.shape[rank - 2], left.shape[rank - 1], right.shape[rank - 1]};
  if (std::ranges::count(sizes, Size(1)) > 0) return true;
  const auto is_small = [&](const Size& size) {
    return context.IsAtMost(size, context.option<int64_t>("max_small_size", kName), kName);
  };
  const int64_t tall = context.option_or("min_rows", context.target().tall_rows, kName);
  return context.IsAtMost(tall, left.shape[0], kName) &&
         std::ranges::count_if(sizes, is_small) >= 2;
}

Pass MakeDecomposeMatmul() {
  return {.name = std::string(kName),
          .summary = "Turns memory-bound mm, bmm, addmm and baddbmm into multiply and sum",
          .numerics = Numerics::kReassociating,
          .options = {OptionByTarget("min_rows", &Target::tall_rows,
                                     "The rows, or the batch, from which a matmul is tall"),
                      {"max_small_size", int64_t{31}, "A tall matmul needs two sizes no larger"},
                      UndecidedOption(),
                      {"assume_fusion", false,
                       "A code generator will fuse the result, so it always pays"}},
          .reasons = {kAutocast, kZeroCoefficient},
          .run = Run,
          .needs_normal_form = true};
}

}  // namespace graphopt
