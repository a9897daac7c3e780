// What an op's rules see and use: the call at hand, and a way to make more calls.
//
// Rules throw Invalid where PyTorch would raise, and Undecided where they cannot tell. So do the
// accessors here, which keeps the rules short.
#pragma once

#include <absl/types/span.h>

#include <string_view>
#include <vector>

#include "ir/call.h"
#include "ir/error.h"
#include "ir/type.h"

namespace graphopt {

class OpTable;

// Gives meaning to Refs. The types that it returns stay valid for as long as it lives.
class Scope {
 public:
  virtual ~Scope() = default;
  virtual const Type& type(Ref ref) const = 0;

  // Undecided unless `arg` is known to be a tensor.
  const Type& tensor(const Arg& arg) const;
  // An integer, given as a literal, a size expression or an int value.
  Size size(const Arg& arg) const;
};

// Makes calls. One expansion of an op serves three builders: the rewriter stages its nodes, type
// inference traces it, and the evaluator runs it.
class Builder : public Scope {
 public:
  explicit Builder(const OpTable& ops) : ops_(ops) {}

  // `op` is a short name such as "cat" or "add.Tensor". The arguments follow the schema's order,
  // keyword-only ones included, and trailing defaults may be left out. Returns a Ref, or a list of
  // Refs for an op that returns a tuple.
  Arg Emit(std::string_view op, Args args);
  virtual Arg Emit(const Op& op, Args args) = 0;

  // Each of these emits nothing if `x` is already as asked.
  Arg Reshape(const Arg& x, const Shape& shape);
  Arg Permute(const Arg& x, const std::vector<int>& order);
  Arg MoveAxis(const Arg& x, int from, int to);
  Arg Expand(const Arg& x, const Shape& shape);
  Arg Cast(const Arg& x, DType dtype);

  const OpTable& ops() const { return ops_; }

 private:
  const OpTable& ops_;
};

// An op applied to arguments. Accessors take a parameter's name.
class Invocation {
 public:
  Invocation(const Op& op, absl::Span<const Arg> args, const Scope& scope, Mode mode)
      : op_(op), args_(args), scope_(scope), mode_(mode) {}

  const Op& op() const { return op_; }
  absl::Span<const Arg> args() const { return args_; }
  const Scope& scope() const { return scope_; }
  Mode mode() const { return mode_; }

  const Arg& operator[](std::string_view name) const;
  // Whether the op has the parameter, and it is not None.
  bool has(std::string_view name) const;
  bool is_tensor(std::string_view name) const;

  // The first tensor among the arguments, to which axes refer.
  const Type& input() const;
  const Type& tensor(std::string_view name) const { return scope_.tensor((*this)[name]); }
  Size size(std::string_view name) const { return scope_.size((*this)[name]); }
  Shape sizes(std::string_view name) const;
  int64_t integer(std::string_view name) const { return size(name).constant(); }
  std::vector<int64_t> integers(std::string_view name) const;
  double number(std::string_view name) const;
  bool flag(std::string_view name) const;
  // A string, or the name of a device, layout or memory format. Empty for None.
  std::string_view text(std::string_view name) const;
  DType dtype(std::string_view name, DType otherwise) const;
  // Non-negative, and checked against the rank. `axes` is empty for None, and refuses repeats.
  int axis(std::string_view name) const;
  std::vector<int> axes(std::string_view name) const;
  // How many axes the parameter chooses from.
  int AxisRank(std::string_view name) const;

  // A contiguous tensor on the device where the op runs.
  Type Fresh(DType dtype, Shape shape) const;

 private:
  const Op& op_;
  absl::Span<const Arg> args_;
  const Scope& scope_;
  Mode mode_;
};

// Makes an axis non-negative. A 0-d tensor has the axes 0 and -1, as in PyTorch.
int WrapAxis(int64_t axis, int rank);

// A literal bool, integer or float as a double.
double ToNumber(const Arg& arg);

}  // namespace graphopt
