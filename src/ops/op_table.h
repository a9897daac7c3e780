#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/op.h"

namespace graphopt {

class OpTable {
 public:
  // The built-in ops. Immutable, so threads may share it.
  static const OpTable& BuiltIn();

  // A table that starts with the ops of `base`.
  static std::shared_ptr<OpTable> Extending(std::shared_ptr<const OpTable> base);

  Op& Add(std::string_view schema);
  // Adds `f_` for the complete entry `f`. It takes over the spellings that have an `inplace`
  // parameter, for when that is true. Its overload has the same name, unless one is given.
  Op& AddInPlace(const Op& functional, std::string_view overload = {});
  // Once, after the last addition. Throws Invalid for a name that is taken.
  void IndexSpellings();

  // By short name. Asking for an op that the table lacks is a bug.
  const Op& operator[](std::string_view name) const;
  // The overloads that a function of this name chooses from.
  std::vector<const Op*> Named(std::string_view target) const;
  // Without those of its base.
  const std::deque<Op>& all() const { return ops_; }

  // The op that `syntax` means for operands of these types, with a full list of arguments. Empty
  // for an unknown target or arguments; but wrong arguments to an exact overload throw Invalid.
  std::optional<Call> Bind(const Syntax& syntax, const Scope& operands) const;
  // Whether any op goes by this target.
  bool Knows(const Syntax& syntax) const;

 private:
  struct Candidate {
    const Op* op;
    const Spelling* spelling;
  };
  const std::vector<Candidate>* Candidates(const Syntax& syntax) const;

  std::shared_ptr<const OpTable> base_;
  std::deque<Op> ops_;
  absl::flat_hash_map<std::string_view, const Op*> by_name_;
  // In the order of the table, which is the order in which overloads are tried.
  absl::flat_hash_map<std::string_view, std::vector<Candidate>> by_target_;
};

// Drops the module prefixes that do not matter: "torch.ops.aten.f" is "aten.f", "_operator.f" is
// "operator.f", and the function "torch.Tensor.f" is the method ".f".
std::string CanonicalTarget(NodeKind kind, std::string_view target);

// The one spelling of a call: positional arguments without trailing defaults, and keyword-only
// arguments where they differ from theirs.
Syntax Spell(const Call& call);

// As `t_` or `resize_` does. The table holds no such op, since a value has one type.
bool ChangesMetadataInPlace(const Syntax& syntax);

}  // namespace graphopt
