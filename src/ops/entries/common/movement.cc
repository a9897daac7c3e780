#include "ops/entries/common/movement.h"

#include "ops/geometry.h"
#include "ops/rules.h"

namespace graphopt {

Op& AddMovement(OpTable& table, std::string_view schema, std::vector<std::string> data) {
  const auto gives_floats = [&table](const Invocation& call) {
    const Results results = InferResults(table, call);
    return results.empty() || IsFloat(results.front().dtype);
  };
  return table.Add(schema)
      .Costing([](const Invocation&, const Type&) { return 0.0; })
      .ToleratesRounding(std::move(data), gives_floats);
}

Op& AddView(OpTable& table, std::string_view schema) {
  return AddMovement(table, schema).Strides(StrideUse::kPropagated);
}

Op& AddRearrangement(OpTable& table, std::string_view schema, WriteBack undo) {
  if (!undo) {
    undo = [](Builder& builder, const Invocation& call, size_t /*result*/, const Arg& values) {
      return builder.Reshape(values, call.tensor("self").shape);
    };
  }
  return AddView(table, schema).WrittenBack(undo).Derived("self", [undo](const Pullback& p) {
    return undo(p.builder(), p, 0, p.grad());
  });
}

void ShareStorage(const Evaluation& call, absl::Span<Tensor> results) {
  const Tensor self = call.data("self");
  for (Tensor& result : results) {
    result.storage = self.storage;
    result.offset = self.offset;
  }
}

void CopySelf(const Evaluation& call, absl::Span<Tensor> results) {
  results[0].Write(call.data("self").Read());
}

void KeepZeros(const Evaluation& /*call*/, absl::Span<Tensor> /*results*/) {}

Results NoResult(const Invocation& /*call*/) { return {{.kind = Type::Kind::kNone}}; }

bool KeepsShape(const Invocation& call) {
  return call.op().type_rule(call).front().shape == call.tensor("self").shape;
}

Arg DistinctView(Builder& builder, const Arg& source, const Arg& view) {
  return view == source ? builder.Emit("alias", {source}) : view;
}

Shape StridesInFormat(const Type& source, std::string_view format) {
  if (format.empty() || format == "preserve_format") return PreservedStrides(source);
  if (format == "contiguous_format") return ContiguousStrides(source.shape);
  const int rank = format == "channels_last" ? 4 : format == "channels_last_3d" ? 5 : 0;
  if (rank == 0) Fail("unknown memory format '{}'", format);
  if (source.rank() != rank) Fail("{} needs {} axes, not {}", format, rank, source.rank());
  return ChannelsLastStrides(source.shape);
}

Type CopyOf(const Type& source, std::string_view format) {
  Type copy = source;
  copy.strides = StridesInFormat(source, format);
  return copy;
}

Type StridedCopyOf(const Type& source) {
  // Elements that share a place could not take different values.
  return IsExpanded(source) ? CopyOf(source) : source;
}

std::string DenseDevice(const Invocation& call, std::string_view otherwise) {
  if (call.has("layout") && call.text("layout") != "strided") GiveUp("the result is not dense");
  const std::string_view device = call.has("device") ? call.text("device") : otherwise;
  return std::string(device == "cpu:0" ? "cpu" : device);
}

}  // namespace graphopt
