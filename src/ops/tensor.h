// Data for reference evaluation. It is written for clarity: every element is a double, rounded to
// its dtype when stored, and kernels work on row-major copies.
#pragma once

#include <absl/types/span.h>

#include <memory>
#include <vector>

#include "ops/invocation.h"

namespace graphopt {

using Dims = std::vector<int64_t>;
using Elements = std::vector<double>;

Dims ToDims(const Shape& sizes);
int64_t CountElements(absl::Span<const int64_t> shape);

// What storing `value` in a tensor of `dtype` leaves, as PyTorch casts. Undecided for what a double
// cannot hold: complex numbers, and integers beyond 2^53.
double RoundTo(DType dtype, double value);

// A strided view of shared storage. Copies alias.
struct Tensor {
  std::shared_ptr<Elements> storage;
  DType dtype = DType::kFloat32;
  Dims shape, strides;
  int64_t offset = 0;

  // Zeros. Undecided if the type is symbolic, or too large to evaluate.
  static Tensor Allocate(const Type& type);

  // The elements in row-major order.
  Elements Read() const;
  void Write(const Elements& elements) const;

  Tensor BroadcastTo(const Dims& target) const;
  Tensor Permute(const std::vector<int>& order) const;
  Tensor Narrow(int axis, int64_t start, int64_t length) const;
};

// The evaluator's values, and its source of chance.
class Machine : public Builder {
 public:
  using Builder::Builder;
  virtual const Tensor& data(Ref ref) const = 0;

  // The next `count` seeded draws from [0, 1).
  virtual Elements DrawUniform(int64_t count) = 0;
  // One for each element that a dropout of rate `p` keeps, and zero for the rest.
  virtual Elements DrawDropoutMask(int64_t count, double p) = 0;
};

// A call whose operands have data, and whose sizes are all constant.
class Evaluation : public Invocation {
 public:
  Evaluation(const Op& op, absl::Span<const Arg> args, Machine& machine, Mode mode)
      : Invocation(op, args, machine, mode), machine_(machine) {}

  Machine& machine() const { return machine_; }
  // A number becomes a 0-d float64 tensor.
  Tensor data(const Arg& arg) const;
  Tensor data(std::string_view name) const { return data((*this)[name]); }
  Tensor data(const char* name) const { return data((*this)[name]); }

 private:
  Machine& machine_;
};

}  // namespace graphopt
