// Ops that copy a tensor to another dtype, device or memory format, or overwrite one.
#include "ops/entries/common/movement.h"
#include "ops/entries/common/writes.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// The type that a call to clone, _to_copy or any `to` asks for.
Type Requested(const Invocation& call) {
  const Type& self = call.input();
  const Type& model = call.has("other") ? call.tensor("other") : self;
  Type result = CopyOf(self, call.text("memory_format"));
  result.dtype = call.dtype("dtype", model.dtype);
  result.device = DenseDevice(call, model.device);
  if (self.device.starts_with(result.device + ":")) GiveUp("the current device is unknown");
  return result;
}

Results CopyType(const Invocation& call) { return {Requested(call)}; }

bool Converts(const Invocation& call) {
  const Type result = Requested(call);
  return result.dtype != call.input().dtype || result.device != call.input().device;
}

bool KeepsValues(const Invocation& call) { return !Converts(call) && !call.flag("pin_memory"); }

bool AsksForFormat(const Invocation& call) {
  return call.has("memory_format") && call.text("memory_format") != "preserve_format";
}

// Whether a `to` returns its operand. It goes by the format that the strides suggest, so asking
// for `contiguous_format` leaves a transposed matrix as it is.
bool ReturnsSelf(const Invocation& call) {
  if (Converts(call) || call.flag("copy")) return false;
  return !AsksForFormat(call) ||
         SuggestsChannelsLast(call.input()) == call.text("memory_format").starts_with("channels");
}

// One `_to_copy` that names only what changes.
Arg EmitCopy(Builder& builder, const Invocation& call) {
  const Type result = Requested(call);
  const bool moves = result.device != call.input().device;
  return builder.Emit("_to_copy",
                      {call.args().front(), result.dtype, /*layout=*/Arg(),
                       moves ? Arg(Named{Named::Kind::kDevice, result.device}) : Arg(),
                       call.flag("pin_memory") ? Arg(true) : Arg(), call.flag("non_blocking"),
                       AsksForFormat(call) ? call["memory_format"] : Arg()});
}

Arg Convert(Builder& builder, const Invocation& call) {
  return ReturnsSelf(call) ? call["self"] : EmitCopy(builder, call);
}

Arg BatchCast(Builder& builder, const Siblings& siblings) {
  if (!Converts(siblings)) GiveUp("the copies convert nothing");
  if (AsksForFormat(siblings)) GiveUp("a memory format does not carry over to a stack");
  Args args(siblings.args().begin(), siblings.args().end());
  args[0] = siblings.Stacked("self");
  return builder.Emit(siblings.op(), std::move(args));
}

// Adds an op that returns its operand if that is already as asked.
Op& AddCast(OpTable& table, std::string_view schema) {
  return AddMovement(table, schema)
      .Is(Trait::kCast)
      .Strides(StrideUse::kViewOrCopy)
      .NormalizedAs(Convert)
      .LoweredAs(Convert)
      .NoOpIf(KeepsValues)
      .Differentiable(1, {"self"})
      .WithEffects([](const Invocation& call, Effects& effects) {
        try {
          if (call.flag("copy") || Converts(call)) effects.aliases.clear();
        } catch (const Undecided&) {  // Then it may alias, and does nothing worse.
        }
      });
}

void AddCasts(OpTable& table) {
  AddMovement(table,
              "aten._to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, "
              "Device? device=None, bool? pin_memory=None, bool non_blocking=False, "
              "MemoryFormat? memory_format=None) -> Tensor")
      .Typed(CopyType, StrideUse::kPropagated)
      .Evaluated(CopySelf)
      .NoOpIf(KeepsValues)
      .Is(Trait::kPointwise, Trait::kCast)
      .Batched(Family::kPointwise, BatchCast)
      .Is(Trait::kSavesNoOperand)
      .Derived("self", PassGradient);
  AddMovement(table, "prims.convert_element_type(Tensor a, ScalarType dtype) -> Tensor", {"a"})
      .Is(Trait::kCast)
      .Strides(StrideUse::kPropagated)
      .NormalizedAs(EmitCopy)
      .NoOpIf(KeepsValues);

  const auto to = [&](std::string_view overload, std::string_view parameters) -> Op& {
    return AddCast(table, fmt::format("aten.to.{}(Tensor(a) self, {}, bool non_blocking=False, "
                                      "bool copy=False, MemoryFormat? memory_format=None) "
                                      "-> Tensor(a)",
                                      overload, parameters));
  };
  Op& to_dtype = to("dtype", "ScalarType dtype");
  for (const std::string_view name :
       {"float", "double", "half", "bfloat16", "long", "int", "short", "bool"}) {
    to_dtype.Spelled(
        fmt::format(".{}", name),
        fmt::format("Tensor self, *, ScalarType dtype={}, MemoryFormat? memory_format=None", name));
  }
  to_dtype.Spelled(".type", "Tensor self, ScalarType dtype, bool non_blocking=False");
  to("device", "Device device, ScalarType dtype");
  to("other", "Tensor other");
  to("dtype_layout",
     "*, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None")
      .Spelled(".to",
               "Tensor self, Device? device=None, ScalarType? dtype=None, bool non_blocking=False, "
               "bool copy=False, *, MemoryFormat? memory_format=None");
  // PyTorch's schema omits this alias.
  AddCast(table, "aten.type_as(Tensor(a) self, Tensor other) -> Tensor(a)");
}

bool IsInFormat(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (!AsksForFormat(call)) GiveUp("contiguous names no format");
  return SameStrides(self, CopyOf(self, call.text("memory_format")));
}

void AddClones(OpTable& table) {
  AddMovement(table, "aten.clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor")
      .Is(Trait::kCopy)
      .Maps(LayoutKind::kReshape)
      .Typed(CopyType, StrideUse::kPropagated)
      .Evaluated(CopySelf)
      .NoOpIf(KeepsValues)
      .Is(Trait::kSavesNoOperand)
      .Derived("self", PassGradient);
  AddMovement(table,
              "aten.contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) "
              "-> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Strides(StrideUse::kViewOrCopy)
      .NoOpIf(IsInFormat)
      .LoweredAs([](Builder& builder, const Invocation& call) {
        return IsInFormat(call) ? call["self"]
                                : builder.Emit("clone", {call["self"], call["memory_format"]});
      });
  AddMovement(table, "aten.lift_fresh_copy(Tensor self) -> Tensor")
      .Typed(
          [](const Invocation& call) -> Results {
            return {CopyOf(call.tensor("self"), "contiguous_format")};
          },
          StrideUse::kIgnored)
      .Evaluated(CopySelf)
      .Derived("self", PassGradient);
}

Results FillType(const Invocation& call) {
  if (call.is_tensor("value") && call.tensor("value").rank() != 0) {
    Fail("the value must be 0-d, not {}", ToString(call.tensor("value")));
  }
  return {CopyOf(call.tensor("self"))};
}

Kernel BroadcastOf(const char* parameter) {
  return [parameter](const Evaluation& call, absl::Span<Tensor> results) {
    results[0].Write(call.data(parameter).BroadcastTo(results[0].shape).Read());
  };
}

void AddOverwrites(OpTable& table) {
  BatchAsForeachCopy(table.AddInPlace(
      AddMovement(table, "aten.copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor",
                  {"self", "src"})
          .Typed(
              [](const Invocation& call) -> Results {
                CheckExpands(call.tensor("src").shape, call.tensor("self").shape);
                return {StridedCopyOf(call.tensor("self"))};
              },
              StrideUse::kPropagated)
          .Evaluated(BroadcastOf("src"))
          .Derived("self", NoGradient)
          .Derived("src", PassGradient)));
  for (const char* schema : {"aten.fill.Scalar(Tensor self, Scalar value) -> Tensor",
                             "aten.fill.Tensor(Tensor self, Tensor value) -> Tensor"}) {
    table.AddInPlace(AddMovement(table, schema)
                         .Typed(FillType, StrideUse::kPropagated)
                         .Evaluated(BroadcastOf("value"))
                         .Derived("self", NoGradient)
                         .Derived("value", PassGradient));
  }
  table.AddInPlace(AddMovement(table, "aten.zero(Tensor self) -> Tensor")
                       .Typed(FillType, StrideUse::kPropagated)
                       .Evaluated(KeepZeros)
                       .Derived("self", NoGradient));
}

}  // namespace

void AddConversionOps(OpTable& table) {
  AddCasts(table);
  AddClones(table);
  AddOverwrites(table);
}

}  // namespace graphopt
