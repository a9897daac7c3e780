// Ops that see more of a tensor than its type says: where it lies in its storage, or its values as
// numbers and sizes.
#include <algorithm>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

using Kind = Type::Kind;

Results AsStridedType(const Invocation& call) {
  Type view = call.tensor("self");
  view.shape = call.sizes("size");
  view.strides = call.sizes("stride");
  if (view.shape.size() != view.strides.size()) {
    Fail("there are {} sizes but {} strides", view.shape.size(), view.strides.size());
  }
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (SurelyLessEqual(Min(view.shape[axis], view.strides[axis]), -1)) {
      Fail("axis {} has a negative size or stride", axis);
    }
  }
  return {view};
}

void AsStridedKernel(const Evaluation& call, absl::Span<Tensor> results) {
  ShareStorage(call, results);
  if (call.has("storage_offset")) results[0].offset = call.integer("storage_offset");
}

// Otherwise it can reach storage that its operand does not cover.
bool StaysInOperand(const Invocation& call) {
  const Type view = AsStridedType(call).front();
  Size extent = 1;
  for (int axis = 0; axis < view.rank(); ++axis)
    extent += (view.shape[axis] - 1) * view.strides[axis];
  return !call.has("storage_offset") && DenseOrder(call.input()) &&
         SurelyLessEqual(extent, call.input().numel());
}

Arg AsStridedGradient(const Pullback& p) {
  const Type &self = p.input(), &view = p.result().type();
  const Term places = Iota(p.grad(), self.numel()).Call("as_strided", p["size"], p["stride"]);
  return p.grad()
      .Call("new_zeros", Arg::List({self.numel()}))
      .Call("index_add", 0, places.Reshape({view.numel()}), p.grad().Reshape({view.numel()}))
      .Call("as_strided", Arg::List(self.shape), Arg::List(self.strides));
}

Results ResizedType(const Invocation& call) {
  Type resized = call.tensor("self");
  const Shape shape = call.sizes("size");
  if (shape == resized.shape && !call.has("memory_format")) return {resized};
  for (const Size& size : shape) {
    if (!AssumeLessEqual(0, size)) Fail("the size {} is negative", size);
  }
  resized.shape = shape;
  resized.strides = ContiguousStrides(shape);
  return {CopyOf(resized, call.text("memory_format"))};
}

void ResizeKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const size_t extent = results[0].storage->size();
  ShareStorage(call, results);
  Elements& storage = *results[0].storage;
  storage.resize(std::max(storage.size(), static_cast<size_t>(results[0].offset) + extent));
}

void IsContiguousKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Type& self = call.input();
  const std::string_view format = call.text("memory_format");
  const int rank = format == "channels_last" ? 4 : format == "channels_last_3d" ? 5 : self.rank();
  const bool holds = self.rank() == rank &&
                     (format == "preserve_format" ? self.is_contiguous()
                                                  : SameStrides(self, CopyOf(self, format)));
  results[0].Write({holds ? 1.0 : 0.0});
}

Results NumberType(const Invocation& call) {
  const Category category = CategoryOf(call.input().dtype);
  if (category == Category::kComplex || call.input().numel() != 1)
    GiveUp("its operand is not one real number");
  if (category == Category::kInteger) return {Type::Int(std::nullopt)};
  return {{.kind = category == Category::kBool ? Kind::kBool : Kind::kFloat}};
}

// Only the evaluator has the data that decide how many rows there are.
Results NonzeroType(const Invocation& call) {
  const auto* machine = dynamic_cast<const Machine*>(&call.scope());
  if (machine == nullptr) GiveUp("the result's shape depends on the operand's values");
  const Elements elements = machine->data(call["self"].get<Ref>()).Read();
  Type result = call.Fresh(DType::kInt64, {std::ssize(elements) - std::ranges::count(elements, 0.0),
                                           call.input().rank()});
  result.strides = StridesInOrder(result.shape, {1, 0});
  return {result};
}

void NonzeroKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Elements elements = call.data("self").Read();
  const Dims shape = ToDims(call.input().shape),
             strides = ToDims(ContiguousStrides(call.input().shape));
  Elements coordinates;
  for (int64_t at = 0; at < std::ssize(elements); ++at) {
    for (size_t axis = 0; elements[at] != 0 && axis < shape.size(); ++axis) {
      const int64_t coordinate = at / strides[axis] % shape[axis];
      coordinates.push_back(static_cast<double>(coordinate));
    }
  }
  results[0].Write(coordinates);
}

}  // namespace

void AddStorageOps(OpTable& table) {
  AddMovement(table,
              "aten.as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, "
              "SymInt? storage_offset=None) -> Tensor(a)",
              {})
      .Typed(AsStridedType, StrideUse::kObserved)
      .Evaluated(AsStridedKernel)
      .Derived("self", AsStridedGradient)
      .WithEffects([](const Invocation& call, Effects& effects) {
        effects.barrier = !StaysInOperand(call);
      });
  table
      .Add(
          "aten.resize_(Tensor(a!) self, SymInt[] size, *, MemoryFormat? memory_format=None) -> "
          "Tensor(a!)")
      .Typed(ResizedType, StrideUse::kObserved)
      .Evaluated(ResizeKernel)
      .Barrier();
  table.Add("aten.sym_storage_offset(Tensor self) -> SymInt")
      .Typed([](const Invocation&) { return Results{Type::Int(std::nullopt)}; },
             StrideUse::kObserved)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        results[0].Write({static_cast<double>(call.data("self").offset)});
      })
      .Barrier();
  table
      .Add(
          "aten.sym_is_contiguous(Tensor self, MemoryFormat memory_format=contiguous_format) -> "
          "SymBool")
      .Typed([](const Invocation&) { return Results{{.kind = Kind::kBool}}; }, StrideUse::kObserved)
      .Evaluated(IsContiguousKernel);

  // PyTorch ties a symbol to each call of these, so each stays where it is.
  const Op& number = table.Add("aten._local_scalar_dense(Tensor self) -> Scalar")
                         .Typed(NumberType, StrideUse::kIgnored)
                         .Evaluated(CopySelf)
                         .Ordered();
  AddLike(table, number, "aten.item(Tensor self) -> Scalar")
      .TrainedAs(ForwardTo("_local_scalar_dense"));
  table.Add("aten.nonzero(Tensor self) -> Tensor")
      .Typed(NonzeroType, StrideUse::kIgnored)
      .Evaluated(NonzeroKernel)
      .Ordered();
}

}  // namespace graphopt
