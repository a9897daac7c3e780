// Brings each way of writing a call to one form, so that later passes match only that.
//
//   before:  a, b = x.chunk(2, -1)
//            y = torch.concat((b, a), axis=-1)
//   after:   a, b = aten.split_with_sizes.default(x, [4, 4], 1)
//            y = aten.cat.default([b, a], 1)
//
// Legal:    always; the op table gives each op's normal form.
// Pays:     through the passes that follow.
// Numerics: bit-exact.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeNormalize();

// Whether the nodes that this rule makes only restate the one that they replace.
bool IsNormalizingRule(const Cause& cause);

}  // namespace graphopt
