// What a node does, apart from which values it does it to. Both forms are interned, so comparing
// two nodes' attributes is comparing two pointers.
#pragma once

#include <absl/container/inlined_vector.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/arg.h"

namespace graphopt {

struct Op;

enum class NodeKind : uint8_t {
  kPlaceholder,
  kGetAttr,
  kCallFunction,
  kCallMethod,
  kCallModule,
  kOutput,
};
inline constexpr std::array<std::string_view, 6> kNodeKindNames = {
    "placeholder", "get_attr", "call_function", "call_method", "call_module", "output"};

enum class Role : uint8_t { kInput, kParameter, kBuffer };
inline constexpr std::array<std::string_view, 3> kRoleNames = {"input", "parameter", "buffer"};

// The autograd and autocast state that a node runs under.
struct Mode {
  bool grad = true;
  std::optional<DType> autocast;

  bool operator==(const Mode&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Mode& mode) {
    return H::combine(std::move(state), mode.grad, mode.autocast.has_value());
  }
};

// What a node does besides reading its operands and returning fresh results.
struct Effects {
  absl::InlinedVector<uint32_t, 2> writes;   // Operands changed in place.
  absl::InlinedVector<uint32_t, 2> aliases;  // Operands whose storage the results may share.
  bool random = false;
  bool ordered = false;  // Keeps its place among other such nodes: collectives, assertions.
  bool barrier = false;  // May do anything to whatever it can reach.

  bool is_pure() const { return writes.empty() && !random && !ordered && !barrier; }
  bool operator==(const Effects&) const = default;
};

using Keywords = std::vector<std::pair<std::string, Arg>>;

// A node as its file spells it.
struct Syntax {
  NodeKind kind = NodeKind::kCallFunction;
  std::string target;
  Args args;
  Keywords kwargs;
  std::optional<Effects> effects;  // As declared.

  std::string alias_group;   // Of a placeholder.
  Role role = Role::kInput;  // Of a placeholder.
  // Of a pack: the names of the inputs whose elements it holds, one after another.
  std::vector<std::string> members;
  std::optional<Args> value;  // Of a tensor constant, in row-major order.

  bool operator==(const Syntax&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Syntax& syntax) {
    return H::combine(std::move(state), syntax.kind, syntax.target, syntax.args, syntax.kwargs,
                      syntax.alias_group, syntax.members);
  }
};

// An op of the table, with one argument for each parameter of its schema.
struct Call {
  const Op* op;
  Args args;

  bool operator==(const Call&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Call& call) {
    return H::combine(std::move(state), call.op, call.args);
  }
};

}  // namespace graphopt
