#include "ops/pullback.h"

#include "ops/op.h"

namespace graphopt {

Term Term::Transposed() const {
  const int rank = type().rank();
  return {*builder_, builder_->MoveAxis(*this, rank - 1, rank - 2)};
}

Term Term::Where(const Arg& mask) const {
  return Term(*builder_, mask).Call("where.ScalarOther", *this, 0);
}

Term operator+(const Term& a, const Arg& b) { return a.Call("add.Tensor", b); }
Term operator-(const Term& a, const Arg& b) { return a.Call("sub.Tensor", b); }
Term operator*(const Term& a, const Arg& b) { return b == Arg(1) ? a : a.Call("mul.Tensor", b); }
Term operator/(const Term& a, const Arg& b) { return a.Call("div.Tensor", b); }
Term operator-(double a, const Term& b) { return Term(b.builder(), a) - b; }
Term operator-(const Term& a) { return a.Call("neg"); }

Term ZerosLike(Builder& builder, const Type& like) {
  const Named device{Named::Kind::kDevice, like.device};
  return Term(builder, Arg::List(like.shape)).Call("zeros", like.dtype, Arg(), device);
}

Term Pullback::AllGradients() const {
  Args all = gradients_;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].is_none()) all[i] = ZerosLike(builder_, result(i).type());
  }
  return {builder_, Arg::List(all)};
}

bool Pullback::Wants(std::string_view name) const {
  const int index = op().schema.Find(name);
  return index >= 0 && is_wanted_[index];
}

Arg Pullback::OutputMask(std::initializer_list<std::string_view> names) const {
  Args mask;
  for (const std::string_view name : names) mask.emplace_back(Wants(name));
  return Arg::List(mask);
}

Term Pullback::Zeros(std::string_view name) const { return ZerosLike(builder_, tensor(name)); }

}  // namespace graphopt
