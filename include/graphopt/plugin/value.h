// What every rule of a plugin sees: values, and the calls that take them.
//
// Both are valid only within the pass, or the op's rule, that got them. An accessor that does not
// fit its value gives up, as `number()` does for a tensor, which keeps rules short.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "graphopt/plugin/session.h"

namespace graphopt::plugin {
inline namespace v1 {

class Call;
class Value;
using Values = std::vector<Value>;

// An argument or a result: a tensor, a size that may be symbolic, a literal, a list, or None.
class Value {
 public:
  Value() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Value(Number number) {
    if constexpr (std::is_floating_point_v<Number>) {
      kind_ = GRAPHOPT_FLOAT;
      number_ = number;
    } else {
      kind_ = std::is_same_v<Number, bool> ? GRAPHOPT_BOOL : GRAPHOPT_INT;
      integer_ = static_cast<int64_t>(number);
    }
  }
  Value(std::string text) : Value(GRAPHOPT_STRING, std::move(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Values items) : kind_(GRAPHOPT_LIST), items_(std::move(items)) {}
  static Value List(Values items) { return items; }
  static Value DType(std::string name) { return {GRAPHOPT_DTYPE, std::move(name)}; }
  static Value Device(std::string name) { return {GRAPHOPT_DEVICE, std::move(name)}; }
  static Value Layout(std::string name) { return {GRAPHOPT_LAYOUT, std::move(name)}; }
  static Value MemoryFormat(std::string name) { return {GRAPHOPT_MEMORY_FORMAT, std::move(name)}; }

  bool is_none() const { return kind_ == GRAPHOPT_NONE; }
  bool is_tensor() const { return kind_ == GRAPHOPT_TENSOR; }
  bool is_list() const { return kind_ == GRAPHOPT_LIST; }
  // A literal, so not a symbolic size.
  bool is_number() const { return is_integer() || kind_ == GRAPHOPT_FLOAT; }
  bool is_integer() const { return kind_ == GRAPHOPT_INT || kind_ == GRAPHOPT_BOOL; }

  int64_t integer() const { return Expect(is_integer(), "a constant integer").integer_; }
  double number() const {
    return is_integer() ? static_cast<double>(integer_) : Expect(is_number(), "a number").number_;
  }
  bool flag() const { return !is_none() && number() != 0; }
  // A string, or the name of a dtype, device, layout or memory format.
  std::string text() const { return Expect(IsText(kind_), "a string").text_; }
  Values items() const { return Expect(is_list(), "a list").items_; }
  // A size's plausible value. It may guide profit, never legality.
  double estimate() const { return is_number() ? number() : Fact(GRAPHOPT_VALUE_ESTIMATE).number_; }

  // Of a tensor. Its dtype is a name such as "float32"; to pass one, wrap it in Value::DType.
  std::string dtype() const { return Fact(GRAPHOPT_VALUE_DTYPE).text_; }
  bool is_floating() const { return Fact(GRAPHOPT_VALUE_IS_FLOATING).flag(); }
  Values shape() const { return Fact(GRAPHOPT_VALUE_SHAPE).items_; }
  Values strides() const { return Fact(GRAPHOPT_VALUE_STRIDES).items_; }
  int rank() const { return static_cast<int>(shape().size()); }
  Value size(int axis) const {
    const Values sizes = shape();
    const int count = static_cast<int>(sizes.size());
    if (axis < -count || axis >= count) Fail("axis " + std::to_string(axis) + " is out of range");
    return sizes[static_cast<size_t>((axis + count) % count)];
  }
  Value numel() const {
    Value product = 1;
    for (const Value& each : shape()) product = product * each;
    return product;
  }
  std::string device() const { return Fact(GRAPHOPT_VALUE_DEVICE).text_; }
  bool requires_grad() const { return Fact(GRAPHOPT_VALUE_REQUIRES_GRAD).flag(); }

  // In a pass: the call that made it, if one did and is a call of `op`; the calls that read it,
  // once for each time; whether the caller gets it; and whether anything writes to its storage.
  std::optional<Call> producer(const std::string& op = "") const;
  std::vector<Call> users() const;
  bool is_returned() const { return Fact(GRAPHOPT_VALUE_IS_RETURNED).flag(); }
  bool is_written() const { return Fact(GRAPHOPT_VALUE_IS_WRITTEN).flag(); }

  // Arithmetic on sizes and numbers. To compute with tensors, emit a call.
  friend Value operator+(const Value& a, const Value& b) { return Compute(GRAPHOPT_ADD, a, b); }
  friend Value operator-(const Value& a, const Value& b) {
    return Compute(GRAPHOPT_SUBTRACT, a, b);
  }
  friend Value operator*(const Value& a, const Value& b) {
    return Compute(GRAPHOPT_MULTIPLY, a, b);
  }
  friend Value FloorDiv(const Value& a, const Value& b) {
    return Compute(GRAPHOPT_FLOOR_DIVIDE, a, b);
  }
  // These are proofs: false may only mean that nobody knows. A tensor equals only itself.
  friend bool operator==(const Value& a, const Value& b) {
    if (a.is_remote() || b.is_remote()) return Compute(GRAPHOPT_SURELY_EQUAL, a, b).flag();
    if (a.is_integer() && b.is_integer()) return a.integer_ == b.integer_;
    if (a.is_number() && b.is_number()) return a.number() == b.number();
    if (IsText(a.kind_) && IsText(b.kind_)) return a.text_ == b.text_;
    return a.kind_ == b.kind_ && a.items_ == b.items_;
  }
  // It would be no proof. Write `!(a == b)` to decline, or for two sizes SurelyUnequal.
  friend bool operator!=(const Value&, const Value&) = delete;
  friend bool SurelyUnequal(const Value& a, const Value& b) {
    return Compute(GRAPHOPT_SURELY_UNEQUAL, a, b).flag();
  }
  friend bool SurelyLessEqual(const Value& a, const Value& b) {
    return Compute(GRAPHOPT_SURELY_AT_MOST, a, b).flag();
  }

  // For the wrapper's other classes.
  static Value Fetch(detail::Session session, GraphoptValue handle) {
    Value value;
    value.session_ = session;
    value.handle_ = handle;
    value.kind_ = session(&GraphoptApi::kind_of, handle);
    if (value.is_integer()) value.integer_ = session(&GraphoptApi::integer_of, handle);
    if (value.kind_ == GRAPHOPT_FLOAT) value.number_ = session(&GraphoptApi::number_of, handle);
    if (IsText(value.kind_)) value.text_ = session(&GraphoptApi::text_of, handle);
    const size_t count = value.is_list() ? session(&GraphoptApi::count_items, handle) : 0;
    for (size_t i = 0; i < count; ++i)
      value.items_.push_back(Fetch(session, session(&GraphoptApi::item_of, handle, i)));
    return value;
  }
  GraphoptValue Send(detail::Session session) const {
    if (is_remote() || is_none()) return handle_;
    if (kind_ == GRAPHOPT_BOOL) return session(&GraphoptApi::make_bool, integer_ != 0);
    if (kind_ == GRAPHOPT_INT) return session(&GraphoptApi::make_int, integer_);
    if (kind_ == GRAPHOPT_FLOAT) return session(&GraphoptApi::make_float, number_);
    if (!is_list()) return session(&GraphoptApi::make_text, kind_, text_.c_str());
    std::vector<GraphoptValue> handles;
    handles.reserve(items_.size());
    for (const Value& item : items_) handles.push_back(item.Send(session));
    return session(&GraphoptApi::make_list, handles.data(), handles.size());
  }

 private:
  Value(GraphoptKind kind, std::string text) : kind_(kind), text_(std::move(text)) {}

  static bool IsText(int kind) { return kind >= GRAPHOPT_STRING && kind <= GRAPHOPT_MEMORY_FORMAT; }
  bool is_remote() const { return kind_ > GRAPHOPT_LIST; }
  const Value& Expect(bool holds, const char* what) const {
    if (!holds) GiveUp(std::string("an argument is not ") + what);
    return *this;
  }
  Value Fact(GraphoptValueFact fact) const {
    Expect(is_remote(), "a tensor");
    return Fetch(session_, session_(&GraphoptApi::value_fact, handle_, fact));
  }

  static Value Compute(GraphoptOperation operation, const Value& a, const Value& b) {
    if (a.kind_ == GRAPHOPT_FLOAT || b.kind_ == GRAPHOPT_FLOAT) {
      if (operation != GRAPHOPT_SURELY_EQUAL)
        return ComputeLiterals(operation, a.number(), b.number());
    }
    const detail::Session session = a.session_.api != nullptr ? a.session_ : b.session_;
    if (session.api == nullptr) return ComputeLiterals(operation, a.integer(), b.integer());
    return Fetch(session,
                 session(&GraphoptApi::compute, operation, a.Send(session), b.Send(session)));
  }
  template <class Number>
  static Value ComputeLiterals(GraphoptOperation operation, Number a, Number b) {
    if (operation == GRAPHOPT_ADD) return a + b;
    if (operation == GRAPHOPT_SUBTRACT) return a - b;
    if (operation == GRAPHOPT_MULTIPLY) return a * b;
    if (operation == GRAPHOPT_SURELY_AT_MOST) return a <= b;
    if (operation == GRAPHOPT_SURELY_UNEQUAL) return a != b;
    if (b == 0) Fail("a size is divided by zero");
    if constexpr (std::is_integral_v<Number>) {
      return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    } else {
      return std::floor(a / b);
    }
  }

  int kind_ = GRAPHOPT_NONE;
  int64_t integer_ = 0;
  double number_ = 0;
  std::string text_;
  Values items_;
  detail::Session session_;
  GraphoptValue handle_ = 0;
};

// An op applied to arguments.
//
// An op is named as in the text form: "mul" for all of ATen's overloads of it, "mul.Tensor" for
// one, "acme.swish" for a plugin's. An op that graphopt does not know goes by its target.
class Call {
 public:
  Call(detail::Session session, GraphoptCall handle) : session_(session), handle_(handle) {}

  // "aten.mul.Tensor", or the like.
  std::string target() const { return Fact(GRAPHOPT_CALL_TARGET).text(); }
  bool Is(const std::string& op) const {
    return session_(&GraphoptApi::is_call_of, handle_, op.c_str()) != 0;
  }
  // By the name in the op's schema, with defaults filled in. For an unknown op, a keyword.
  Value operator[](const std::string& parameter) const {
    return Value::Fetch(session_, session_(&GraphoptApi::argument_of, handle_, parameter.c_str()));
  }
  // In the schema's order. For an unknown op, the positional ones.
  Values arguments() const { return Fact(GRAPHOPT_CALL_ARGUMENTS).items(); }

  // The rest is for passes.
  Values results() const { return Fact(GRAPHOPT_CALL_RESULTS).items(); }
  Value result(size_t index = 0) const { return results().at(index); }
  // It writes nothing, draws no random numbers, and may be moved.
  bool is_pure() const { return Fact(GRAPHOPT_CALL_IS_PURE).flag(); }
  // "model.py:41", or without a location "node 'y'".
  std::string where() const { return Fact(GRAPHOPT_CALL_PLACE).text(); }
  // A key for a pass's own tables.
  uint32_t id() const { return handle_; }

 protected:
  detail::Session session() const { return session_; }

 private:
  Value Fact(GraphoptCallFact fact) const {
    return Value::Fetch(session_, session_(&GraphoptApi::call_fact, handle_, fact));
  }

  detail::Session session_;
  GraphoptCall handle_;
};

namespace detail {
inline std::vector<Call> ToCalls(Session session, const Value& list) {
  std::vector<Call> calls;
  for (const Value& id : list.items()) calls.emplace_back(session, id.integer());
  return calls;
}
}  // namespace detail

inline std::optional<Call> Value::producer(const std::string& op) const {
  const Value id = is_remote() ? Fact(GRAPHOPT_VALUE_PRODUCER) : Value();
  if (id.is_none()) return std::nullopt;
  const Call call(session_, static_cast<GraphoptCall>(id.integer()));
  return op.empty() || call.Is(op) ? std::optional(call) : std::nullopt;
}

inline std::vector<Call> Value::users() const {
  return detail::ToCalls(session_, Fact(GRAPHOPT_VALUE_USERS));
}

// Makes calls.
class Builder {
 public:
  explicit Builder(detail::Session session) : session_(session) {}

  // Takes arguments as PyTorch does, a list as `Value::List({a, b})`. Returns a list for an op that
  // returns several results.
  Value Emit(const std::string& op, Values arguments,
             const std::vector<std::pair<std::string, Value>>& keywords = {}) const {
    std::vector<const char*> names;
    for (const auto& [name, value] : keywords) {
      names.push_back(name.c_str());
      arguments.push_back(value);
    }
    const GraphoptValue list = Value::List(std::move(arguments)).Send(session_);
    return Value::Fetch(session_,
                        session_(&GraphoptApi::emit, op.c_str(), list, names.data(), names.size()));
  }

 protected:
  detail::Session session() const { return session_; }

 private:
  detail::Session session_;
};

}  // namespace v1
}  // namespace graphopt::plugin
