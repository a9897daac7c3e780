// Reductions, softmax and the norms all treat a tensor as independent lanes. A lane holds the
// elements that differ only in their place along the axes that the op works on.
#pragma once

#include <vector>

#include "ops/tensor.h"

namespace graphopt {

using Lanes = std::vector<Elements>;

// The axes from `first` up to, and without, `end`.
std::vector<int> AxisRange(int first, int end);

// The axes of the input that `dim` names: all of them if it is absent, None or empty.
std::vector<int> WorkingAxes(const Invocation& call);

// The lanes come in the row-major order of the other axes.
Lanes ReadLanes(const Tensor& tensor, const std::vector<int>& axes);
void WriteLanes(const Tensor& tensor, const std::vector<int>& axes, const Lanes& lanes);

double Sum(const Elements& lane);
double Mean(const Elements& lane);
double Dot(const Elements& a, const Elements& b);
// Divides by the lane's length less `correction`.
double Variance(const Elements& lane, double correction = 0);
double LogSumExp(const Elements& lane);

void Softmax(Elements& lane);
void LogSoftmax(Elements& lane);

}  // namespace graphopt
