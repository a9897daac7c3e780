// What it takes to carry a saved value to the backward in fewer bytes.
#pragma once

#include <optional>

#include "rewrite/pair_editor.h"

namespace graphopt {

struct Codec {
  double bytes = 0;
  double seconds = 0;
  // The most that either direction allocates at once, with its result.
  double encoding_bytes = 0, decoding_bytes = 0;
};

// Stages `edit`, and discards it again. None if it declines.
std::optional<Codec> MeasureCodec(PairEditor& editor, const std::function<Outcome()>& edit);

}  // namespace graphopt
