#include "eval/stored_values.h"

namespace graphopt {
namespace {

StoredTensor Store(DType dtype, Dims shape, const Elements& elements) {
  const auto [tensor, bytes] = StoredTensor::Allocate(dtype, std::move(shape));
  EncodeElements(dtype, elements, bytes);
  return tensor;
}

}  // namespace

Value ToValue(const StoredTensor& stored, const Type& type) {
  if (type.kind == Type::Kind::kInt) return Value::Of(static_cast<int64_t>(stored[0]));
  if (type.kind == Type::Kind::kFloat) return Value::Of(stored[0]);
  if (type.kind == Type::Kind::kBool) return Value::Of(stored[0] != 0);
  Value value = Value::Zeros(type);
  if (stored.dtype != type.dtype || stored.shape != value.tensor.shape)
    Fail("its data are no {}", ToString(type));
  Elements reordered(type.is_contiguous() ? 0 : stored.count());
  Elements& elements = type.is_contiguous() ? *value.tensor.storage : reordered;
  for (int64_t i = 0; i < std::ssize(elements); ++i) elements[i] = stored[i];
  if (!type.is_contiguous()) value.tensor.Write(elements);
  stored.Release();
  return value;
}

std::optional<StoredTensor> ToStored(const Value& value) {
  switch (value.type.kind) {
    case Type::Kind::kTensor:
      return Store(value.tensor.dtype, value.tensor.shape, value.tensor.Read());
    case Type::Kind::kInt:
      return Store(DType::kInt64, {}, {RoundTo(DType::kInt64, ToNumber(value.literal))});
    case Type::Kind::kFloat:
      return Store(DType::kFloat64, {}, {ToNumber(value.literal)});
    case Type::Kind::kBool:
      return Store(DType::kBool, {}, {ToNumber(value.literal)});
    default:
      return std::nullopt;
  }
}

Value ToValue(const Args& constant, const Type& type) {
  Value value = Value::Zeros(type);
  Elements elements;
  for (const Arg& element : constant) elements.push_back(ToNumber(element));
  if (type.numel() != std::ssize(elements)) GiveUp("its value does not fit its type");
  value.tensor.Write(elements);
  return value;
}

}  // namespace graphopt
