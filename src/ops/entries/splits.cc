// Ops that split a tensor into views along one axis.
#include "ir/limits.h"
#include "ir/long_sizes.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

size_t CountParts(const Invocation& call, const Size& count) {
  if (!count.is_constant()) GiveUp("the number of parts, {}, is symbolic", count);
  if (count.constant() > kMaxParts) GiveUp("there are over {} parts", kMaxParts);
  if (count.constant() * call.tensor("self").rank() > kMaxPartAxes)
    GiveUp("its parts have over {} axes in all", kMaxPartAxes);
  return count.constant();
}

const Size& SplitLength(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (self.rank() == 0) Fail("a 0-d tensor cannot be split");
  return self.shape[call.axis("dim")];
}

Results SplitType(const Invocation& call) {
  const Size& length = SplitLength(call);
  const int axis = call.axis("dim");
  const Shape sizes = call.sizes("split_sizes");
  Results parts(sizes.size(), call.tensor("self"));
  const Size total = Sum(sizes);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!AssumeLessEqual(0, sizes[i])) Fail("the split size {} is negative", sizes[i]);
    parts[i].shape[axis] = sizes[i];
  }
  if (!AssumeEqual(total, length)) {
    Fail("the split sizes add up to {}, but axis {} has length {}", total, axis, length);
  }
  return parts;
}

Results UnbindType(const Invocation& call) {
  const size_t count = CountParts(call, SplitLength(call));
  const int axis = call.axis("dim");
  Type part = call.tensor("self");
  part.shape.erase(part.shape.begin() + axis);
  part.strides.erase(part.strides.begin() + axis);
  return Results(count, part);
}

// Lays the parts end to end. One that has lost the axis is one element thick.
void SplitKernel(const Evaluation& call, absl::Span<Tensor> parts) {
  const Tensor self = call.data("self");
  const int axis = call.axis("dim");
  ShareStorage(call, parts);
  int64_t start = 0;
  for (Tensor& part : parts) {
    part.offset += start * self.strides[axis];
    start += part.shape.size() == self.shape.size() ? part.shape[axis] : 1;
  }
}

Arg WritePart(Builder& builder, const Invocation& call, size_t part, const Arg& values) {
  const Shape sizes = call.sizes("split_sizes");
  const Size start = Sum(Shape(sizes.begin(), sizes.begin() + part));
  return builder.Emit("slice_scatter",
                      {call["self"], values, call["dim"], start, start + sizes[part]});
}

Arg WriteSlice(Builder& builder, const Invocation& call, size_t slice, const Arg& values) {
  return builder.Emit("select_scatter", {call["self"], values, call["dim"], slice});
}

Arg SplitInto(Builder& builder, const Invocation& call, const Arg& sizes) {
  return builder.Emit("split_with_sizes", {call["self"], sizes, call.axis("dim")});
}

// Parts of `size`, and a last one that takes what is left.
Arg SplitEvery(Builder& builder, const Invocation& call, const Size& size) {
  const Size& length = SplitLength(call);
  if (!AssumeLessEqual(0, size)) Fail("the split size {} is negative", size);
  if (size == 0 && SurelyLessEqual(1, length)) Fail("only an empty axis has parts of size 0");
  if (SurelyLessEqual(length, size)) return SplitInto(builder, call, Arg::List({length}));
  if (size == 0) GiveUp("only an empty axis has parts of size 0");
  const Size count = ExactDiv(length, size).value_or(FloorDiv(length - 1, size) + 1);
  Shape sizes(CountParts(call, count), size);
  sizes.back() = length - (count - 1) * size;
  return SplitInto(builder, call, Arg::List(sizes));
}

Arg Chunk(Builder& builder, const Invocation& call) {
  const int64_t chunks = call.integer("chunks");
  if (chunks <= 0) Fail("the number of chunks must be positive, not {}", chunks);
  if (const std::optional<Size> size = ExactDiv(SplitLength(call), chunks)) {
    return SplitInto(builder, call, Arg::List(Shape(CountParts(call, chunks), *size)));
  }
  return SplitEvery(builder, call, FloorDiv(SplitLength(call) - 1, chunks) + 1);
}

// Autograd lets slices be written in place, unlike the parts of a split.
Arg SliceAt(Builder& builder, const Invocation& call, Shape bounds) {
  bounds.push_back(SplitLength(call));
  Args parts;
  Size start;
  for (const Size& end : bounds) {
    parts.push_back(builder.Emit("slice.Tensor", {call["self"], call.axis("dim"), start, end}));
    start = end;
  }
  return Arg::List(parts);
}

Arg SliceIntoSections(Builder& builder, const Invocation& call) {
  const Size sections = call.size("sections");
  if (SurelyLessEqual(sections, 0)) Fail("the number of sections must be positive");
  const Size least = FloorDiv(SplitLength(call), sections);
  const Size longer = Mod(SplitLength(call), sections);
  Shape bounds(CountParts(call, sections) - 1);
  for (int64_t i = 1; i <= std::ssize(bounds); ++i) bounds[i - 1] = least * i + Min(longer, i);
  return SliceAt(builder, call, std::move(bounds));
}

}  // namespace

void AddSplitOps(OpTable& table) {
  AddView(table,
          "aten.split_with_sizes(Tensor(a) self, SymInt[] split_sizes, Axis dim=0) -> Tensor(a)[]")
      .Maps(LayoutKind::kSlice)
      .Spelled("torch.split",
               "Tensor tensor:self, int[] split_size_or_sections:split_sizes, int dim=0")
      .Spelled(".split", "Tensor self, int[] split_size:split_sizes, int dim=0")
      .Spelled("aten.split.sizes", "Tensor self, int[] split_size:split_sizes, int dim=0")
      .Spelled("aten.split")
      .Typed(SplitType, StrideUse::kPropagated)
      .Evaluated(SplitKernel)
      .WrittenBack(WritePart)
      .Derived("self", [](const Pullback& p) { return p.AllGradients().Call("cat", p["dim"]); });
  AddView(table, "aten.split.Tensor(Tensor(a) self, SymInt split_size, Axis dim=0) -> Tensor(a)[]")
      .Spelled("torch.split",
               "Tensor tensor:self, int split_size_or_sections:split_size, int dim=0")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return SplitEvery(builder, call, call.size("split_size"));
      });
  AddView(table, "aten.chunk(Tensor(a) self, int chunks, Axis dim=0) -> Tensor(a)[]")
      .NormalizedAs(Chunk);
  AddView(table, "aten.unbind.int(Tensor(a) self, Axis dim=0) -> Tensor(a)[]")
      .Maps(LayoutKind::kSlice)
      .Typed(UnbindType, StrideUse::kPropagated)
      .Evaluated(SplitKernel)
      .WrittenBack(WriteSlice)
      .Derived("self", [](const Pullback& p) { return p.AllGradients().Call("stack", p["dim"]); });
  AddView(table,
          "aten.tensor_split.sections(Tensor(a) self, SymInt sections, Axis dim=0) -> Tensor(a)[]")
      .NormalizedAs(SliceIntoSections);
  AddView(table,
          "aten.tensor_split.indices(Tensor(a) self, SymInt[] indices, Axis dim=0) -> Tensor(a)[]")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return SliceAt(builder, call, call.sizes("indices"));
      });
}

}  // namespace graphopt
