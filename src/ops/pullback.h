// What a derivative rule sees, and the notation that it is written in.
//
//   .Derived("self", [](const Pullback& p) { return p.grad() * p["self"].Call("cos"); })
#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/invocation.h"

namespace graphopt {

// An argument that knows its builder, so that formulas can be written as formulas.
class Term : public Arg {
 public:
  Term(Builder& builder, Arg arg) : Arg(std::move(arg)), builder_(&builder) {}

  Builder& builder() const { return *builder_; }
  const Type& type() const { return builder_->tensor(*this); }

  // Calls `op` with this as its first argument.
  template <class... Rest>
  Term Call(std::string_view op, const Rest&... rest) const {
    return {*builder_, builder_->Emit(op, {*this, Arg(rest)...})};
  }
  Term Reshape(const Shape& shape) const { return {*builder_, builder_->Reshape(*this, shape)}; }
  Term Cast(DType dtype) const { return {*builder_, builder_->Cast(*this, dtype)}; }
  // With its last two axes swapped.
  Term Transposed() const;
  // Itself where the mask holds, and zero elsewhere, even if it is not finite there.
  Term Where(const Arg& mask) const;

 private:
  Builder* builder_;
};

Term operator+(const Term& a, const Arg& b);
Term operator-(const Term& a, const Arg& b);
Term operator*(const Term& a, const Arg& b);
Term operator/(const Term& a, const Arg& b);
Term operator-(double a, const Term& b);
Term operator-(const Term& a);

// A contiguous tensor of zeros with the dtype, shape and device of `like`.
Term ZerosLike(Builder& builder, const Type& like);

// A call of the forward, with the gradients of its results. Those that are zero are None.
class Pullback : public Invocation {
 public:
  // `is_wanted` says for each parameter whether it needs a gradient.
  Pullback(const Invocation& call, Builder& builder, Args results, Args gradients,
           std::vector<bool> is_wanted)
      : Invocation(call),
        builder_(builder),
        results_(std::move(results)),
        gradients_(std::move(gradients)),
        is_wanted_(std::move(is_wanted)) {}

  Builder& builder() const { return builder_; }
  Term operator[](std::string_view name) const { return {builder_, Invocation::operator[](name)}; }
  Term result(size_t index = 0) const { return {builder_, results_[index]}; }
  Term grad(size_t index = 0) const { return {builder_, gradients_[index]}; }
  // As a list, with tensors of zeros in place of None.
  Term AllGradients() const;

  bool Wants(std::string_view name) const;
  // The argument of that name of PyTorch's backward kernels.
  Arg OutputMask(std::initializer_list<std::string_view> names) const;
  // Zeros in the shape of an operand.
  Term Zeros(std::string_view name) const;

 private:
  Builder& builder_;
  Args results_, gradients_;
  std::vector<bool> is_wanted_;
};

// The rules of an op that hands its gradient on, and of one that is constant almost everywhere.
inline Arg PassGradient(const Pullback& p) { return p.grad(); }
inline Arg NoGradient(const Pullback& /*p*/) { return {}; }

}  // namespace graphopt
