// Between the evaluator's values and the data that a file or a host holds.
#pragma once

#include <optional>

#include "eval/value.h"
#include "formats/stored_tensor.h"

namespace graphopt {

// `type` has constant sizes. A number comes from a 0-d tensor.
Value ToValue(const StoredTensor& stored, const Type& type);
// A number becomes a 0-d tensor. Nothing for None and for other constants.
std::optional<StoredTensor> ToStored(const Value& value);

// The `value` of a `get_attr`.
Value ToValue(const Args& constant, const Type& type);

}  // namespace graphopt
