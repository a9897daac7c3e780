// Autograd hands one gradient to both operands of an addition, and copies it before an input keeps
// it as its `.grad`. A view of it is kept as it is. So if a rewrite puts a stack or a view between
// the two, the gradients of different inputs overlap, and clipping scales them twice.
#pragma once

#include "analysis/gradient_paths.h"

namespace graphopt {

// Whether the value may get the very gradient that `user`'s result got, or a view of it.
bool GetsGradientOf(const Graph& graph, ValueId value, NodeId user);

// Whether other values, or the caller, may have the gradient that this one gets.
bool MayShareGradient(const Graph& graph, ValueId value);

// Whether an input may keep the gradient that `user` gives the value, with no kernel in between.
bool MayBecomeInputsGradient(const Graph& graph, GradientPaths& paths, ValueId value, NodeId user);

}  // namespace graphopt
