#include "ops/invocation.h"

#include <algorithm>
#include <numeric>

#include "ops/op.h"
#include "ops/op_table.h"

namespace graphopt {

const Type& Scope::tensor(const Arg& arg) const {
  if (!arg.is<Ref>() || !type(arg.get<Ref>()).is_tensor()) GiveUp("an operand's type is unknown");
  return type(arg.get<Ref>());
}

Size Scope::size(const Arg& arg) const {
  if (const Size* literal = arg.get_if<Size>()) return *literal;
  if (const Ref* ref = arg.get_if<Ref>()) {
    if (const std::optional<Size>& value = type(*ref).value) return *value;
  }
  GiveUp("an integer argument is known only at run time");
}

Arg Builder::Emit(std::string_view op, Args args) {
  const Op& found = ops_[op];
  const std::vector<Parameter>& parameters = found.schema.parameters;
  args.reserve(parameters.size());  // The pool keeps it, slack and all.
  for (size_t i = args.size(); i < parameters.size(); ++i) {
    args.push_back(parameters[i].fallback.value());
  }
  return Emit(found, std::move(args));
}

Arg Builder::Reshape(const Arg& x, const Shape& shape) {
  if (tensor(x).shape == shape) return x;
  // PyTorch works out one size by itself, which saves reading it at run time.
  Shape request = shape;
  const auto is_symbolic = [](const Size& size) { return !size.is_constant(); };
  if (std::ranges::count_if(shape, is_symbolic) == 1 && std::ranges::count(shape, Size(0)) == 0) {
    *std::ranges::find_if(request, is_symbolic) = -1;
  }
  return Emit("reshape", {x, Arg::List(request)});
}

Arg Builder::Permute(const Arg& x, const std::vector<int>& order) {
  return std::ranges::is_sorted(order) ? x : Emit("permute", {x, Arg::List(order)});
}

Arg Builder::MoveAxis(const Arg& x, int from, int to) {
  std::vector<int> order(tensor(x).rank());
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return Permute(x, order);
}

Arg Builder::Expand(const Arg& x, const Shape& shape) {
  const Shape& current = tensor(x).shape;
  if (current == shape) return x;
  Shape request = shape;
  for (size_t back = 1; back <= std::min(current.size(), shape.size()); ++back) {
    Size& size = request[shape.size() - back];
    if (!size.is_constant() && size == current[current.size() - back]) size = -1;
  }
  return Emit("expand", {x, Arg::List(request)});
}

Arg Builder::Cast(const Arg& x, DType dtype) {
  return tensor(x).dtype == dtype ? x : Emit("_to_copy", {x, dtype});
}

const Arg& Invocation::operator[](std::string_view name) const {
  const int index = op_.schema.Find(name);
  if (index < 0) throw std::logic_error(fmt::format("{} has no parameter '{}'", op_.name, name));
  return args_[index];
}

bool Invocation::has(std::string_view name) const {
  const int index = op_.schema.Find(name);
  return index >= 0 && !args_[index].is_none();
}

bool Invocation::is_tensor(std::string_view name) const {
  if (!has(name)) return false;
  const Ref* ref = (*this)[name].get_if<Ref>();
  return ref != nullptr && scope_.type(*ref).is_tensor();
}

const Type& Invocation::input() const {
  for (size_t i = 0; i < args_.size(); ++i) {
    const Parameter& parameter = op_.schema.parameters[i];
    if (parameter.kind > Parameter::Kind::kTensorLike) continue;
    if (!parameter.is_list) {
      if (is_tensor(parameter.name)) return scope_.tensor(args_[i]);
      if (parameter.kind == Parameter::Kind::kTensor && !args_[i].is_none()) break;
      continue;
    }
    const Args& items = args_[i].items();
    if (items.empty()) Fail("the list of tensors is empty");
    // cat skips empty vectors, whatever the rank of the rest.
    for (const Arg& item : items) {
      const Type& type = scope_.tensor(item);
      if (op_.name != "cat" || type.shape != Shape{0}) return type;
    }
    return scope_.tensor(items.front());
  }
  GiveUp("an operand's type is unknown");
}

Shape Invocation::sizes(std::string_view name) const {
  Shape sizes;
  for (const Arg& item : (*this)[name].items()) sizes.push_back(scope_.size(item));
  return sizes;
}

std::vector<int64_t> Invocation::integers(std::string_view name) const {
  std::vector<int64_t> integers;
  for (const Size& size : sizes(name)) integers.push_back(size.constant());
  return integers;
}

double Invocation::number(std::string_view name) const {
  const Arg& arg = (*this)[name];
  return ToNumber(arg.is<Ref>() ? Arg(scope_.size(arg)) : arg);
}

bool Invocation::flag(std::string_view name) const { return has(name) && number(name) != 0; }

std::string_view Invocation::text(std::string_view name) const {
  if (!has(name)) return {};
  const Arg& arg = (*this)[name];
  return arg.is<Named>() ? arg.get<Named>().name : arg.get<std::string>();
}

DType Invocation::dtype(std::string_view name, DType otherwise) const {
  return has(name) ? (*this)[name].get<DType>() : otherwise;
}

int Invocation::AxisRank(std::string_view name) const {
  const Parameter& parameter = op_.schema.parameters[op_.schema.Find(name)];
  return input().rank() + (parameter.kind == Parameter::Kind::kNewAxis ? 1 : 0);
}

int Invocation::axis(std::string_view name) const {
  const int64_t axis = integer(name);
  return WrapAxis(axis, AxisRank(name));
}

std::vector<int> Invocation::axes(std::string_view name) const {
  std::vector<int> axes;
  if (!has(name)) return axes;
  for (const int64_t axis : integers(name)) {
    axes.push_back(WrapAxis(axis, AxisRank(name)));
    if (std::ranges::count(axes, axes.back()) > 1) Fail("axis {} is given twice", axes.back());
  }
  return axes;
}

Type Invocation::Fresh(DType dtype, Shape shape) const {
  // A 0-d CPU tensor may accompany tensors on any device.
  std::string device = "cpu";
  for (const Arg& arg : args_) {
    arg.ForEachRef([&](Ref ref) {
      if (device == "cpu") device = scope_.type(ref).device;
    });
  }
  return Type::Tensor(dtype, std::move(shape), std::move(device));
}

int WrapAxis(int64_t axis, int rank) {
  const int limit = std::max(rank, 1);
  if (axis < -limit || axis >= limit) {
    Fail("axis {} is out of range; it must be from {} to {}", axis, -limit, limit - 1);
  }
  return static_cast<int>(axis < 0 ? axis + limit : axis);
}

double ToNumber(const Arg& arg) {
  if (const bool* flag = arg.get_if<bool>()) return *flag ? 1 : 0;
  if (const Size* size = arg.get_if<Size>()) return static_cast<double>(size->constant());
  if (const Float* number = arg.get_if<Float>()) return number->value;
  GiveUp("an argument is not a real number");
}

}  // namespace graphopt
