// An op's parameters and results, written as PyTorch writes them:
//
//   aten.add_.Tensor(Tensor(a!) self, TensorLike other, *, Scalar alpha=1) -> Tensor(a!)
//
// `(a)` marks an operand that the result aliases and `(a!)` one that is written. We add four types:
// `TensorLike` takes a tensor or a number; `Axis` is an int that indexes the first tensor's axes,
// and `NewAxis` one that indexes them with one inserted; `Any` takes anything.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/arg.h"

namespace graphopt {

struct Parameter {
  enum class Kind : uint8_t {
    kTensor,
    kTensorLike,
    kScalar,
    kInt,
    kAxis,
    kNewAxis,
    kFloat,
    kBool,
    kString,
    kDType,
    kDevice,
    kLayout,
    kMemoryFormat,
    kAny,
  };

  std::string name;
  // In a spelling's own signature, `training:train` passes `training` as the op's `train`.
  std::string passed_as;
  Kind kind = Kind::kAny;
  bool is_optional = false;         // `T?`, `T[]?`
  bool is_list = false;             // `T[]`
  bool has_optional_items = false;  // `T?[]`
  int repeat = 0;                   // `int[2]` takes one int for two.
  bool is_keyword_only = false;
  bool is_aliased = false;
  bool is_written = false;
  std::optional<Arg> fallback;

  bool is_axis() const { return kind == Kind::kAxis || kind == Kind::kNewAxis; }
};

struct Schema {
  std::string target;  // "aten.cat.default"
  std::vector<Parameter> parameters;
  bool returns_tuple = false;
  std::optional<size_t> result_count;  // None for a list.

  // The parameter's position, or -1.
  int Find(std::string_view name) const;
};

// An ATen or prims name without an overload gets ".default".
Schema ParseSchema(std::string_view text);
// Parses what stands between a schema's parentheses.
std::vector<Parameter> ParseParameters(std::string_view text);

}  // namespace graphopt
