#include "passes/decompose/decompose_matmul.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "pass/rewriter.h"

namespace graphopt {
namespace {

// Products that were estimated to gain less than this have measured slower.
constexpr double kMargin = 1.3;
constexpr std::string_view kName = "decompose_matmul";

// All the terms of the product. If the factors share more than one index, that is the last but one.
Term Terms(const Term& left, const Term& right) {
  const int rank = left.type().rank();
  if (left.type().shape.back() == 1) return left * right;
  return left.Call("unsqueeze", rank) * (rank == 2 ? right : right.Call("unsqueeze", 1));
}

bool Adds(std::string_view op) { return op == "addmm" || op == "baddbmm"; }
bool IsProduct(std::string_view op) { return Adds(op) || op == "mm" || op == "bmm"; }

// Products of one size with a factor in one storage. A code generator runs their multiplies in one
// loop, so all the results are live at once, where a library call's is used while in the cache.
class Siblings {
 public:
  explicit Siblings(Unit& unit) : unit_(unit) {
    for (const NodeId id : unit.graph.nodes()) {
      if (!IsProduct(OpName(unit.graph, id))) continue;
      for (const int side : {1, 2}) ++counts_[KeyOf(id, side)];
    }
  }

  double BytesBeside(NodeId product) {
    const int count = std::max({counts_[KeyOf(product, 1)], counts_[KeyOf(product, 2)], 1});
    return (count - 1) * BytesOf(product);
  }

 private:
  using Key = std::pair<uint32_t, double>;

  double BytesOf(NodeId product) const {
    return unit_.graph.type(unit_.graph.result(product)).bytes();
  }
  // The factors are the last two operands.
  Key KeyOf(NodeId product, int from_end) {
    const ValueId factor =
        unit_.graph.operand(product, unit_.graph.num_operands(product) - from_end);
    return {unit_.facts.storage().Root(factor).index, BytesOf(product)};
  }

  Unit& unit_;
  absl::flat_hash_map<Key, int> counts_;
};

Outcome Decompose(Rewriter& rewriter, NodeId id, std::optional<Siblings>& fused) {
  const Graph& graph = rewriter.graph();
  const bool adds = Adds(OpName(graph, id));
  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const Arg &left = args[adds ? 1 : 0], &right = args[adds ? 2 : 1];
  if (!IsMemoryBound(rewriter.tensor(left), rewriter.tensor(right), rewriter.context())) return {};

  const DType dtype = rewriter.tensor(left).dtype;
  if (graph[id].has_recorded_types && !IsFloat(dtype)) GiveUp("it may truncate its coefficients");
  if (call.mode().autocast)
    return Missed("autocast", "autocast would not cast a multiply and a sum");
  // A coefficient of zero makes the product ignore NaN, yet still give a gradient.
  if (adds && (call.number("alpha") == 0 ||
               (call.number("beta") == 0 && call.tensor("self").requires_grad))) {
    return Missed("zero-coefficient", "an operand is multiplied by zero");
  }
  // Widening one factor widens the terms. A single term is rounded once anyway.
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
  rewriter.ReplaceWithFresh(graph.result(id), rewriter.Cast(result, dtype));
  PassContext& context = rewriter.context();
  const Ruling ruling = context.referee().Judge(context.pass().name, graph, id);
  if (ruling == Ruling::kNever) return TunedOff();
  if (ruling == Ruling::kAlways || context.option<bool>("assume_fusion"))
    return Applied("memory-bound");
  if (fused && fused->BytesBeside(id) > context.target().cache_bytes) {
    return Missed("unprofitable", "it would be fused with siblings that overflow the cache");
  }
  Trade trade = rewriter.Estimate();
  if (fused) {
    trade.added += EstimateMaskedSteps(graph, graph.producer(ToValue(terms)), context.target());
  }
  if (trade.added.seconds * kMargin < trade.removed.seconds) return Applied("memory-bound");
  return Missed("unprofitable", "{}{}", trade.ToString(),
                trade.pays() ? ", too small a gain to rely on" : "");
}

void Run(PassContext& context) {
  for (Unit& unit : context.units()) {
    std::optional<Siblings> fused;
    if (context.runtime().fuses) fused.emplace(unit);
    Rewriter rewriter(context, unit);
    rewriter.Sweep([&](NodeId id) {
      if (!IsProduct(OpName(unit.graph, id))) return;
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
                                     "The rows, or the batch, from which a product is tall"),
                      {"max_small_size", int64_t{31}, "A tall product needs two sizes no larger"},
                      UndecidedOption(),
                      {"assume_fusion", false,
                       "A code generator will fuse the result, so it always pays"}},
          .run = Run,
          .needs_normal_form = true};
}

}  // namespace graphopt
