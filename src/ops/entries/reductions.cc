// Ops that fold each lane of a tensor into one element.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

using DTypeRule = DType (*)(const Invocation&);
using Fold = double (*)(const Elements&);

Type ReducedType(const Invocation& call, DType dtype) {
  const Shape& input = call.input().shape;
  const std::vector<int> axes = WorkingAxes(call);
  Shape shape;
  for (int axis = 0; axis < std::ssize(input); ++axis) {
    if (std::ranges::count(axes, axis) == 0) {
      shape.push_back(input[axis]);
    } else if (call.flag("keepdim")) {
      shape.push_back(1);
    }
  }
  return call.Fresh(dtype, std::move(shape));
}

DType AccumulatorDType(const Invocation& call) {
  const DType input = call.input().dtype;
  return call.dtype("dtype", CategoryOf(input) < Category::kFloat ? DType::kInt64 : input);
}

DType StatisticDType(const Invocation& call) {
  const DType dtype = call.dtype("dtype", call.input().dtype);
  if (CategoryOf(dtype) == Category::kComplex) GiveUp("the operand is complex");
  if (!IsFloat(dtype)) Fail("it takes no {} operand", Name(dtype));
  return dtype;
}

DType ExtremumDType(const Invocation& call) {
  for (const int axis : WorkingAxes(call)) {
    if (!AssumeLessEqual(1, call.input().shape[axis]))
      Fail("axis {} is empty, so it has no extremum", axis);
  }
  return call.input().dtype;
}

DType TruthDType(const Invocation& call) {
  // Here alone an empty list means no axes rather than all.
  if (call.has("dim") && call["dim"] == Arg::List({})) GiveUp("the list of axes is empty");
  return call.input().dtype == DType::kUInt8 ? DType::kUInt8 : DType::kBool;
}

Lanes InputLanes(const Evaluation& call) {
  const Arg self = call.machine().Cast(call["self"], call.dtype("dtype", call.input().dtype));
  return ReadLanes(call.data(self), WorkingAxes(call));
}

void WriteFolded(const Lanes& lanes, const std::function<double(const Elements&)>& fold,
                 const Tensor& result) {
  Elements elements(lanes.size());
  std::ranges::transform(lanes, elements.begin(), fold);
  result.Write(elements);
}

// A result or its gradient, with an axis of length one for each that was reduced.
Term WithKeptAxes(const Pullback& p, const Term& reduced) {
  Shape shape = p.input().shape;
  for (const int axis : WorkingAxes(p)) shape[axis] = 1;
  return reduced.Reshape(shape);
}

Size LaneLength(const Pullback& p) {
  Size length = 1;
  for (const int axis : WorkingAxes(p)) length *= p.input().shape[axis];
  return length;
}

Term OverLanes(const Pullback& p, const Term& reduced) {
  const Term narrow = WithKeptAxes(p, reduced).Cast(p.input().dtype);
  return {p.builder(), p.builder().Expand(narrow, p.input().shape)};
}

// The candidates that equal the result share its gradient evenly.
Term ShareAmongTies(const Pullback& p, const Term& candidates) {
  const Term wins = candidates.Call("eq.Tensor", WithKeptAxes(p, p.result()));
  const Term ties = wins.Call("sum.dim_IntList", Arg::List(WorkingAxes(p)), true);
  return WithKeptAxes(p, p.grad()) / ties * wins;
}

Arg ExtremumGradient(const Pullback& p) { return ShareAmongTies(p, p["self"]); }

Arg CumulativeSumGradient(const Pullback& p) {
  const Arg axes = Arg::List({p["dim"]});
  return p.grad().Call("flip", axes).Call("cumsum", p["dim"]).Call("flip", axes);
}

// `variance_grad` is the gradient of the variance.
Term VarianceGradient(const Pullback& p, const Term& variance_grad) {
  const Term centered = p["self"] - p["self"].Call("mean.dim", Arg::List(WorkingAxes(p)), true);
  const Term length = variance_grad.Cast(std::max(p.input().dtype, DType::kFloat32))
                          .Call("new_full", Arg::List({}), LaneLength(p));
  const Term freedom = length - (p.has("correction") ? p.number("correction") : 1);
  return WithKeptAxes(p, variance_grad) * 2 / freedom * centered;
}

Op& AddReduction(OpTable& table, std::string_view schema, DTypeRule dtype, Fold fold) {
  Op& op =
      table.Add(schema)
          .Typed(
              [dtype](const Invocation& call) { return Results{ReducedType(call, dtype(call))}; },
              StrideUse::kIgnored)
          .Evaluated([fold](const Evaluation& call, absl::Span<Tensor> results) {
            WriteFolded(InputLanes(call), fold, results[0]);
          });
  return op.schema.Find("dim") < 0
             ? op
             : op.Is(Trait::kReduction).WithOverhead(2).Batched(Family::kReduction, BatchAlongAxes);
}

// The overload of `along` for a whole tensor.
void AddWhole(OpTable& table, const Op& along, std::string_view schema) {
  AddLike(table, along, schema)
      .WithOverhead(1)
      .Batched(Family::kReduction, nullptr)
      .NormalizedAs([&along](Builder& builder, const Invocation& call) {
        return builder.Emit(along,
                            {call["self"], Arg::List(WorkingAxes(call)), false, call["dtype"]});
      });
}

void AddSums(OpTable& table) {
  const Op& sum =
      AddReduction(table,
                   "aten.sum.dim_IntList(Tensor self, Axis[1]? dim, bool keepdim=False, "
                   "*, ScalarType? dtype=None) -> Tensor",
                   AccumulatorDType, Sum)
          .Is(Trait::kSum, Trait::kAccumulates)
          .Derived("self", [](const Pullback& p) { return OverLanes(p, p.grad()); })
          .Is(Trait::kSavesNoOperand)
          .UnderAutocast(Autocast::kFloat32OnGpu)
          .ToleratesRounding({"self"});
  AddWhole(table, sum, "aten.sum(Tensor self, *, ScalarType? dtype=None) -> Tensor");
  const Op& mean =
      AddReduction(table,
                   "aten.mean.dim(Tensor self, Axis[1]? dim, bool keepdim=False, *, "
                   "ScalarType? dtype=None) -> Tensor",
                   StatisticDType, Mean)
          .Is(Trait::kMean, Trait::kAccumulates)
          .Derived("self", [](const Pullback& p) { return OverLanes(p, p.grad() / LaneLength(p)); })
          .Is(Trait::kSavesNoOperand)
          .ToleratesRounding({"self"});
  AddWhole(table, mean, "aten.mean(Tensor self, *, ScalarType? dtype=None) -> Tensor");

  AddReduction(
      table, "aten.logsumexp(Tensor self, Axis[1] dim, bool keepdim=False) -> Tensor",
      [](const Invocation& call) {
        const DType input = call.input().dtype;
        return CategoryOf(input) < Category::kFloat ? DType::kFloat32 : input;
      },
      LogSumExp)
      .Derived("self",
               [](const Pullback& p) {
                 return WithKeptAxes(p, p.grad()) *
                        (p["self"] - WithKeptAxes(p, p.result())).Call("exp");
               })
      .UnderAutocast(Autocast::kFloat32OnGpu);

  table.Add("aten.cumsum(Tensor self, Axis dim, *, ScalarType? dtype=None) -> Tensor")
      .Typed(
          [](const Invocation& call) {
            call.axis("dim");
            return Results{call.Fresh(AccumulatorDType(call), call.input().shape)};
          },
          StrideUse::kIgnored)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        Lanes lanes = InputLanes(call);
        for (Elements& lane : lanes) std::partial_sum(lane.begin(), lane.end(), lane.begin());
        WriteLanes(results[0], WorkingAxes(call), lanes);
      })
      .Derived("self", CumulativeSumGradient)
      .Is(Trait::kReduction)
      .WithOverhead(2)
      .Batched(Family::kReduction, BatchAlongAxes)
      .UnderAutocast(Autocast::kFloat32OnGpu)
      .ToleratesRounding({"self"});
}

double Multiplied(const Elements& lane) {
  return std::accumulate(lane.begin(), lane.end(), 1.0, std::multiplies());
}

Arg ProductGradient(const Pullback& p) {
  const Term x = p["self"].Cast(p.grad().type().dtype), is_zero = x.Call("eq.Scalar", 0);
  const Term zeros = is_zero.Call("sum.dim_IntList", Arg::List(WorkingAxes(p)), true);
  const Term factors = x.Call("masked_fill.Scalar", is_zero, 1);
  const Term product =
      p.has("dim") ? factors.Call("prod.dim_int", p["dim"], true) : factors.Call("prod");
  return WithKeptAxes(p, p.grad()) * ProductOfOthers(x, product, zeros);
}

void AddProducts(OpTable& table) {
  const auto add = [&](std::string_view overload) -> Op& {
    return AddReduction(table,
                        fmt::format("aten.prod.{}, *, ScalarType? dtype=None) -> Tensor", overload),
                        AccumulatorDType, Multiplied)
        .Derived("self", ProductGradient)
        .UnderAutocast(Autocast::kFloat32);
  };
  add("dim_int(Tensor self, Axis dim, bool keepdim=False");
  add("default(Tensor self")
      .Batched(Family::kReduction, [](Builder& builder, const Siblings& siblings) {
        return Term(builder, siblings.Stacked("self"))
            .Reshape({siblings.count(), siblings.input().numel()})
            .Call("prod.dim_int", 1, false, siblings["dtype"]);
      });
}

// The place of the first NaN, or else of the first element that is largest once times `kSign`.
template <int kSign>
double PlaceOfExtremum(const Elements& lane) {
  size_t best = 0;
  for (size_t at = 1; at < lane.size() && !std::isnan(lane[best]); ++at) {
    if (!(kSign * lane[at] <= kSign * lane[best])) best = at;
  }
  return static_cast<double>(best);
}

template <int kSign>
double Extremum(const Elements& lane) {
  return lane.at(static_cast<size_t>(PlaceOfExtremum<kSign>(lane)));
}

void AddExtremum(OpTable& table, std::string_view name, Fold value, Fold place) {
  AddReduction(
      table,
      fmt::format("aten.a{}(Tensor self, Axis[1] dim=[], bool keepdim=False) -> Tensor", name),
      ExtremumDType, value)
      .Derived("self", ExtremumGradient);
  AddReduction(table, fmt::format("aten.{}(Tensor self) -> Tensor", name), ExtremumDType, value)
      .Derived("self", ExtremumGradient);
  table
      .Add(fmt::format("aten.{}.dim(Tensor self, Axis dim, bool keepdim=False) -> (Tensor, Tensor)",
                       name))
      .Typed(
          [](const Invocation& call) {
            return Results{ReducedType(call, ExtremumDType(call)),
                           ReducedType(call, DType::kInt64)};
          },
          StrideUse::kIgnored)
      .Evaluated([value, place](const Evaluation& call, absl::Span<Tensor> results) {
        const Lanes lanes = InputLanes(call);
        WriteFolded(lanes, value, results[0]);
        WriteFolded(lanes, place, results[1]);
      })
      .Derived("self",
               [](const Pullback& p) {
                 return p.Zeros("self").Call("scatter.src", p["dim"], WithKeptAxes(p, p.result(1)),
                                             WithKeptAxes(p, p.grad()));
               })
      .Is(Trait::kReduction)
      .WithOverhead(2)
      .Batched(Family::kReduction, [](Builder& builder, const Siblings& siblings) {
        return BatchAlongAxes(builder, siblings).items().front();
      });
  AddReduction(
      table,
      fmt::format("aten.arg{}(Tensor self, Axis? dim=None, bool keepdim=False) -> Tensor", name),
      [](const Invocation& call) {
        ExtremumDType(call);
        return DType::kInt64;
      },
      place);
}

void AddQuantifier(OpTable& table, std::string_view name, Fold fold) {
  for (const std::string_view overload :
       {"default(Tensor self)", "dim(Tensor self, Axis dim, bool keepdim=False)",
        "dims(Tensor self, Axis[]? dim=None, bool keepdim=False)"}) {
    AddReduction(table, fmt::format("aten.{}.{} -> Tensor", name, overload), TruthDType, fold);
  }
}

// Adds the overloads of a measure of spread: `finish` of the variance, and perhaps the mean.
void AddSpread(OpTable& table, std::string_view name, double (*finish)(double), bool with_mean,
               DerivativeRule derivative) {
  const std::string_view returned = with_mean ? "(Tensor, Tensor)" : "Tensor";
  Op& op =
      table
          .Add(fmt::format("aten.{}.correction(Tensor self, Axis[1]? dim=None, *, "
                           "Scalar? correction=None, bool keepdim=False) -> {}",
                           name, returned))
          .Typed(
              [with_mean](const Invocation& call) {
                return Results(with_mean ? 2 : 1, ReducedType(call, StatisticDType(call)));
              },
              StrideUse::kIgnored)
          .Evaluated([finish](const Evaluation& call, absl::Span<Tensor> results) {
            const Lanes lanes = InputLanes(call);
            const double correction = call.has("correction") ? call.number("correction") : 1;
            const auto spread = [&](const Elements& x) { return finish(Variance(x, correction)); };
            WriteFolded(lanes, spread, results[0]);
            if (results.size() > 1) WriteFolded(lanes, Mean, results[1]);
          })
          .Derived("self", std::move(derivative));
  if (!with_mean)
    op.Is(Trait::kReduction).WithOverhead(2).Batched(Family::kReduction, BatchAlongAxes);
  for (const std::string_view overload :
       {"default(Tensor self, bool unbiased=True)",
        "dim(Tensor self, Axis[1]? dim, bool unbiased=True, bool keepdim=False)"}) {
    table.Add(fmt::format("aten.{}.{} -> {}", name, overload, returned))
        .NormalizedAs([&op](Builder& builder, const Invocation& call) {
          return builder.Emit(op, {call["self"], call.has("dim") ? call["dim"] : Arg(),
                                   call.flag("unbiased") ? Arg() : Arg(0), call.flag("keepdim")});
        })
        .Strides(StrideUse::kIgnored);
  }
}

Results VectorNormType(const Invocation& call) {
  const Type& input = call.input();
  if (StatisticDType(call) != input.dtype) GiveUp("it casts its operand");
  const double order = call.number("ord");
  if (order == 0) GiveUp("a count requires a gradient, yet sends none back");
  if ((order < 0 || std::isinf(order)) && !SurelyLessEqual(1, input.numel()))
    GiveUp("an empty lane has no such norm");
  return {ReducedType(call, input.dtype)};
}

double VectorNorm(Elements lane, double order) {
  for (double& x : lane) x = std::abs(x);
  if (std::isinf(order)) return order > 0 ? Extremum<1>(lane) : Extremum<-1>(lane);
  for (double& x : lane) x = std::pow(x, order);
  return std::pow(Sum(lane), 1 / order);
}

Arg VectorNormGradient(const Pullback& p) {
  const double order = p.number("ord");
  const Term x = p["self"], grad = WithKeptAxes(p, p.grad()), norm = WithKeptAxes(p, p.result());
  if (order == 1) return x.Call("sgn") * grad;
  if (order == 2) return grad * (x / norm).Where(norm.Call("ne.Scalar", 0));
  if (std::isinf(order)) return x.Call("sgn") * ShareAmongTies(p, x.Call("abs"));
  const Term slope = (x.Call("abs") / norm).Call("pow.Tensor_Scalar", order - 1);
  const Term is_smooth = x.Call("ne.Scalar", 0).Call("logical_and", norm);
  return x.Call("sgn") * grad * slope.Where(is_smooth);
}

void AddVectorNorms(OpTable& table) {
  const Op& norm =
      table
          .Add(
              "aten.linalg_vector_norm(Tensor self, Scalar ord=2, Axis[1]? dim=None, "
              "bool keepdim=False, *, ScalarType? dtype=None) -> Tensor")
          .Spelled("torch.linalg.vector_norm")
          .Typed(VectorNormType, StrideUse::kIgnored)
          .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
            const auto fold = [&](const Elements& x) { return VectorNorm(x, call.number("ord")); };
            WriteFolded(InputLanes(call), fold, results[0]);
          })
          .Derived("self", VectorNormGradient)
          .Is(Trait::kReduction)
          .WithOverhead(2)
          .Batched(Family::kReduction, BatchAlongAxes)
          .UnderAutocast(Autocast::kFloat32OnGpu);
  table
      .Add(
          "torch.norm(Tensor self, Any p='fro', Axis[1]? dim=None, bool keepdim=False, "
          "ScalarType? dtype=None) -> Tensor")
      .Spelled(".norm")
      .NormalizedAs([&norm](Builder& builder, const Invocation& call) {
        const bool is_named = call["p"].is<std::string>();
        if (is_named && (call.text("p") != "fro" || call.axes("dim").size() > 2))
          GiveUp("it is a norm of matrices");
        const Arg order = is_named || !call.has("p") ? Arg(2) : call["p"];
        return builder.Emit(norm,
                            {call["self"], order, call["dim"], call["keepdim"], call["dtype"]});
      });
  table
      .Add(
          "torch.nn.functional.normalize(Tensor input, Scalar p=2, Axis[1] dim=1, "
          "float eps=1e-12) -> Tensor")
      .NormalizedAs([&norm](Builder& builder, const Invocation& call) {
        const Term input(builder, call["input"]);
        const Term length(builder,
                          builder.Emit(norm, {input, call["p"], call["dim"], true, Arg()}));
        return input / length.Call("clamp_min", call["eps"]);
      });
}

}  // namespace

void AddReductionOps(OpTable& table) {
  AddSums(table);
  AddProducts(table);
  AddVectorNorms(table);
  AddExtremum(table, "max", Extremum<1>, PlaceOfExtremum<1>);
  AddExtremum(table, "min", Extremum<-1>, PlaceOfExtremum<-1>);
  AddQuantifier(table, "any", [](const Elements& lane) -> double {
    return std::ranges::count(lane, 0.0) < std::ssize(lane);
  });
  AddQuantifier(table, "all",
                [](const Elements& lane) -> double { return std::ranges::count(lane, 0.0) == 0; });

  const auto as_is = [](double variance) { return variance; };
  AddSpread(table, "var", as_is, /*with_mean=*/false,
            [](const Pullback& p) { return VarianceGradient(p, p.grad()); });
  AddSpread(table, "var_mean", as_is, /*with_mean=*/true, [](const Pullback& p) {
    const Args both = p.AllGradients().items();
    return VarianceGradient(p, {p.builder(), both[0]}) +
           OverLanes(p, Term(p.builder(), both[1]) / LaneLength(p));
  });
  AddSpread(
      table, "std", [](double variance) { return std::sqrt(variance); }, /*with_mean=*/false,
      [](const Pullback& p) {
        return VarianceGradient(
            p, (p.grad() / (p.result() * 2)).Where(p.result().Call("ne.Scalar", 0)));
      });
}

}  // namespace graphopt
