#include "acme.h"

namespace acme {

// linear(x * s, w, b) becomes linear(x, w * s, b), which pays if x is the larger.
Outcome FoldScale(Rewriter& rewriter, const Call& linear) {
  const std::optional<Call> mul = linear["input"].producer("mul");
  if (!mul || !(*mul)["other"].is_number()) return {};
  const Value x = (*mul)["self"], scale = (*mul)["other"], weight = linear["weight"];

  if (!x.is_floating() || x.dtype() != weight.dtype()) {
    return Missed("mixed-dtypes", x.dtype() + " meets a weight of " + weight.dtype());
  }
  const bool is_wide = linear.result().dtype() == "float32" || linear.result().dtype() == "float64";
  if (!is_wide && !rewriter.option("allow_16_bits").flag()) {
    return Missed("narrow-weight", "the scaled weight may not fit " + linear.result().dtype());
  }
  const Value scaled = rewriter.Emit("mul", {weight, scale});
  rewriter.Replace(linear, rewriter.Emit("linear", {x, scaled, linear["bias"]}));
  return rewriter.RefuseIfUnprofitable().value_or(Applied("folded"));
}

}  // namespace acme
