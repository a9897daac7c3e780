// Tells by experiment whether a function of one number magnifies the rounding of its argument.
//
// PyTorch spells the derivative of GELU or SiLU as a dozen calls, among them `exp` and
// `reciprocal`, which alone tolerate no rounding. So the calls are run on a grid of arguments, and
// judged together.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <vector>

#include "eval/machine.h"
#include "ir/id.h"

namespace graphopt {

using CurveId = Id<struct CurveTag>;

class Curves {
 public:
  static constexpr CurveId kIdentity{0};

  explicit Curves(const OpTable& ops);

  CurveId Constant(double value);
  // An elementwise call of curves. None if the evaluator cannot run it.
  CurveId Apply(const Call& call, const std::vector<CurveId>& operands);
  bool IsSmooth(CurveId curve) const { return curves_[curve.index].is_smooth; }

 private:
  struct Curve {
    Value samples;
    bool is_smooth;
  };

  CurveId Add(const Elements& samples);

  ReferenceMachine machine_;
  Elements grid_;
  std::vector<Curve> curves_;
  // Layers repeat, so most questions have been asked before.
  absl::flat_hash_map<double, CurveId> constants_;
  absl::flat_hash_map<std::pair<const Call*, std::vector<CurveId>>, CurveId> calls_;
};

}  // namespace graphopt
