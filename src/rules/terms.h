// Calls as shared terms, so that two ways to write a computation get one Ref.
//
// A rule's step and the nodes of a graph are built over the same leaves, through the op table's own
// normal forms and lowerings. Equal Refs are then a proof that they compute the same.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>

#include "ops/op_table.h"

namespace graphopt::rules {

// Whether its two operands may change places, if `alpha` is one.
bool IsCommutative(const Op& op);

// Whether it only moves or casts elements. A Form leaves such calls out.
bool IsTransparent(const Op& op);

// A builder that takes each call to its normal form, and perhaps lowers it.
class ExpandingBuilder : public Builder {
 public:
  ExpandingBuilder(const OpTable& ops, Mode mode, bool lowers)
      : Builder(ops), mode_(mode), lowers_(lowers) {}

  using Builder::Emit;
  Arg Emit(const Op& op, Args args) final;

 protected:
  virtual Arg EmitExpanded(const Op& op, Args args) = 0;
  Mode mode() const { return mode_; }

 private:
  Mode mode_;
  bool lowers_;
};

class Terms final : public ExpandingBuilder {
 public:
  enum class Depth : uint8_t {
    kNormal,
    kLowered,
    kCanonical,  // Lowered, without copies and no-ops, with views merged and operands sorted.
  };

  // The Refs of `leaves` are terms too.
  Terms(const OpTable& ops, const Scope& leaves, Mode mode, Depth depth)
      : ExpandingBuilder(ops, mode, depth != Depth::kNormal), leaves_(leaves), depth_(depth) {}

  const Type& type(Ref ref) const override;
  // Null for a leaf.
  const Call* CallOf(const Arg& term) const;

 private:
  struct Term {
    Call call;
    Type type;
  };

  Arg EmitExpanded(const Op& op, Args args) override;
  Arg Canonical(const Op& op, Args args);
  Arg Reshaped(const Arg& x, const Shape& shape);
  Arg Permuted(const Arg& x, std::vector<int> order);
  Arg Intern(const Op& op, Args args);

  const Scope& leaves_;
  Depth depth_;
  std::deque<Term> terms_;
  absl::flat_hash_map<Call, Arg> known_;
};

}  // namespace graphopt::rules
