// Ops over the last one, two or three axes of an image, or of a batch of images.
#pragma once

#include <vector>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/window.h"

namespace graphopt {

// Two, unless the op's name says 1d or 3d.
int ImageRank(const Invocation& call);

// These describe the operand `self`.
std::vector<int> ImageAxes(const Invocation& call);
Shape InputImage(const Invocation& call);
// Its batch, channels and memory format, with images of the shape `image`.
Type WithImage(const Invocation& call, const Shape& image);

// For a call with a `kernel_size`: its window, and the number of places on each axis.
Window PoolingWindow(const Invocation& call);
Shape PooledImage(const Invocation& call);
// The `output_size` of an adaptive pooling.
Shape AdaptedImage(const Invocation& call);

// Place i of `count` covers an axis from floor(i * length / count) to ceil((i + 1) * length /
// count). These are the two bounds, as vectors on the device of `like`.
std::pair<Term, Term> AdaptiveCells(const Term& like, const Size& length, const Size& count);

// Runs the 2-d op `target` on sequences, as images of one row. Its arguments are those of the call.
Term OnOneRow(std::string_view target, const Term& sequences, const Invocation& call);

}  // namespace graphopt
