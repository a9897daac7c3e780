#include "ops/ambient_mode.h"

namespace graphopt {

Mode AmbientMode::Apply(Mode stated) const {
  if (!stated.autocast && !autocast_.empty()) stated.autocast = autocast_.back();
  stated.grad &= grad_;
  return stated;
}

void AmbientMode::Follow(const Syntax& syntax) {
  const auto argument = [&](size_t index) {
    return index < syntax.args.size() ? syntax.args[index] : Arg();
  };
  if (syntax.target.ends_with("._set_grad_enabled")) {
    grad_ = argument(0) != Arg(false);
  } else if (syntax.target.ends_with("._enter_autocast")) {
    const DType usual = argument(0) == Arg("cpu") ? DType::kBFloat16 : DType::kFloat16;
    const DType dtype = argument(1).is<DType>() ? argument(1).get<DType>() : usual;
    autocast_.push_back(argument(2) == Arg(false) ? std::nullopt : std::optional(dtype));
  } else if (syntax.target.ends_with("._exit_autocast") && !autocast_.empty()) {
    autocast_.pop_back();
  }
}

}  // namespace graphopt
