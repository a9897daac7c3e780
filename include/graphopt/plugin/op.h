// An op of a plugin's own. Only its schema is required; what it leaves out makes passes careful.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graphopt/plugin/value.h"

namespace graphopt::plugin {
inline namespace v1 {

// The type of one result.
struct TensorType {
  std::string dtype;
  Values shape;
  // A tensor of that shape, whose order of axes and device it takes. Without one it is contiguous,
  // on the operands' device. The last two override either.
  Value like{};
  Value strides{};
  Value device{};
};
// What `torch.empty_like` gives; for an operand that the result aliases, that operand's type.
inline TensorType Like(const Value& tensor) { return {tensor.dtype(), tensor.shape(), tensor}; }
// What `torch.empty` gives, on the operands' device.
inline TensorType Fresh(std::string dtype, Values shape) {
  return {std::move(dtype), std::move(shape), Value()};
}

// Independent calls that differ only in their tensors, whose types are equal but for strides. As a
// Call, it is the first of them, whose tensors a rule may pass on only where they are shared.
class Siblings : public Call {
 public:
  using Call::Call;

  int64_t count() const { return session()(&GraphoptApi::count_siblings); }
  // Whether all of them pass the same thing.
  bool shared(const std::string& parameter) const {
    return session()(&GraphoptApi::siblings_share, parameter.c_str()) != 0;
  }
  // Their tensors on a new first axis, or concatenated along one of theirs.
  Value Stacked(const std::string& parameter) const { return Join(parameter, Value()); }
  Value Concatenated(const std::string& parameter, int axis) const { return Join(parameter, axis); }

 private:
  Value Join(const std::string& parameter, const Value& axis) const {
    return Value::Fetch(
        session(), session()(&GraphoptApi::join_siblings, parameter.c_str(), axis.Send(session())));
  }
};

// In row-major order, whatever the strides. Writing rounds them to the tensor's dtype.
using Elements = std::vector<double>;

// A call whose tensors have data, and whose sizes are all constant.
class Evaluation : public Call {
 public:
  using Call::Call;

  Elements Read(const Value& tensor) const {
    Elements elements(static_cast<size_t>(tensor.numel().integer()));
    session()(&GraphoptApi::read_tensor, tensor.Send(session()), elements.data(), elements.size());
    return elements;
  }
  // For an operand that the schema marks as written.
  void Write(const Value& tensor, const Elements& elements) const {
    session()(&GraphoptApi::write_tensor, tensor.Send(session()), elements.data(), elements.size());
  }
  void Return(const Elements& elements, size_t result = 0) const {
    session()(&GraphoptApi::write_result, result, elements.data(), elements.size());
  }
};

// Valid while the plugin is being defined.
class Op {
 public:
  Op(detail::Session session, uint32_t handle) : session_(session), handle_(handle) {}

  Op& Typed(std::function<std::vector<TensorType>(const Call&)> rule) {
    return Set(GRAPHOPT_TYPE_RULE, [rule = std::move(rule)](detail::Session session, auto call) {
      for (const TensorType& type : rule(Call(session, call))) {
        session(&GraphoptApi::add_result_type, type.dtype.c_str(),
                Value::List(type.shape).Send(session), type.like.Send(session),
                type.strides.Send(session), type.device.Send(session));
      }
    });
  }
  // For `--check`. It needs a type rule.
  Op& Evaluated(std::function<void(const Evaluation&)> kernel) {
    return Set(GRAPHOPT_KERNEL, [kernel = std::move(kernel)](detail::Session session, auto call) {
      kernel(Evaluation(session, call));
    });
  }
  // Returns all the siblings' results, stacked on a new first axis. For an op with one result.
  Op& Batched(std::function<Value(Builder&, const Siblings&)> rule) {
    return SetBuilding<Siblings>(GRAPHOPT_BATCH_RULE, std::move(rule));
  }
  // The same call in other ops. It gives a derivative, and the type rule and the kernel if they are
  // left out. The op must declare its effects all the same. It stays in the graph, unless
  // `--training` differentiates it.
  Op& DefinedAs(std::function<Value(Builder&, const Call&)> rule) {
    return SetBuilding<Call>(GRAPHOPT_DEFINITION, std::move(rule));
  }

  // The effects that a schema cannot state. It draws random numbers; it keeps its place among
  // collectives and assertions; it may do anything at all; some data make it raise.
  Op& Random() { return Set(GRAPHOPT_OP_RANDOM); }
  Op& Ordered() { return Set(GRAPHOPT_OP_ORDERED); }
  Op& Barrier() { return Set(GRAPHOPT_OP_BARRIER); }
  Op& ChecksData() { return Set(GRAPHOPT_OP_CHECKS_DATA); }
  // Otherwise its operands keep their strides, and a batched call gets contiguous ones.
  Op& TakesAnyStrides() { return Set(GRAPHOPT_OP_TAKES_ANY_STRIDES); }

 private:
  Op& Set(GraphoptOpTrait trait) {
    session_(&GraphoptApi::set_op_trait, handle_, trait);
    return *this;
  }
  template <class Body>
  Op& Set(GraphoptOpRule which, Body body) {
    session_(&GraphoptApi::set_op_rule, handle_, which, detail::HandOver(std::move(body)));
    return *this;
  }
  template <class Subject, class Rule>
  Op& SetBuilding(GraphoptOpRule which, Rule rule) {
    return Set(which, [rule = std::move(rule)](detail::Session session, auto call) {
      Builder builder(session);
      session(&GraphoptApi::set_returned, rule(builder, Subject(session, call)).Send(session));
    });
  }

  detail::Session session_;
  uint32_t handle_;
};

}  // namespace v1
}  // namespace graphopt::plugin
