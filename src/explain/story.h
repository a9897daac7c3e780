// What happened to some nodes: the rewrites on their way, where they end, and what was declined.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <string>
#include <vector>

#include "explain/optimization_record.h"
#include "explain/provenance.h"
#include "pipeline/registry.h"

namespace graphopt {

struct Story {
  struct Step {
    const Cause* cause;
    const Decision* decision = nullptr;  // The first that speaks of it.
    std::optional<uint32_t> slice;       // Where the one subject sits in a batch.
  };
  std::vector<Step> steps;            // Oldest first, and each rule once.
  std::vector<uint32_t> items;        // At the other end: of the output, or of the input.
  std::vector<OriginId> roots;        // Looking back: the nodes that the user wrote.
  const Cause* removed_by = nullptr;  // Looking forward, if nothing is left.
  std::vector<const Decision*> refusals;
};

// Refusals with one pass, code and rule, at one line.
using Miss = std::vector<const Decision*>;

class RecordIndex {
 public:
  RecordIndex(const OptimizationRecord& record, const Registry& registry);

  const OptimizationRecord& record() const { return record_; }
  // A pass that the registry lacks, such as a plugin's, is one that declares nothing.
  const Pass& PassNamed(std::string_view name) const;
  bool Is(std::string_view pass, Pass::Kind kind) const { return PassNamed(pass).kind == kind; }
  // Those that no later rewrite overcame.
  absl::Span<const Decision* const> refusals() const { return refusals_; }
  // Empty for a code that no pass declares.
  std::string_view AdviceFor(std::string_view code) const;

  Story WhatBecameOf(absl::Span<const OriginId> origins);
  Story WhereFrom(absl::Span<const OriginId> origins);
  // The first of the user's nodes that it descends from, which takes no search.
  OriginId FirstRootOf(OriginId origin) const { return first_roots_[origin.index]; }
  // The input's node that has this origin, if any does.
  const Item* InputAt(OriginId origin);

  // The siblings of the latest batch that `origin` descends from, in the order of its slices.
  absl::Span<const OriginId> SlicesOf(OriginId origin);
  // For a node that no rule changed or declined.
  std::string WhyUntouched(const Item& item) const;
  std::vector<Miss> GroupMisses() const;

 private:
  using ItemsAt = SideTable<OriginId, absl::InlinedVector<uint32_t, 1>>;
  bool IsAboutPlumbing(const Decision& refusal, OriginId origin) const;
  bool IsSecondThought(const Decision& refusal, OriginId origin) const;
  Story Tell(const std::vector<OriginId>& path, ItemsAt& ends);
  std::string SignatureOf(const Item& item) const;

  const OptimizationRecord& record_;
  const OriginLog& log_;
  const Registry& registry_;
  std::vector<Reason> reasons_;
  Provenance provenance_;
  std::vector<Fate> fates_;
  ItemsAt inputs_, outputs_;
  // For a sibling: each batch that took it, and as which slice.
  SideTable<OriginId, absl::InlinedVector<std::pair<OriginId, uint32_t>, 1>> batches_;
  std::vector<const Decision*> refusals_;
  std::vector<OriginId> first_roots_;  // By origin.
  SideTable<OriginId, std::vector<const Decision*>> decisions_;
  absl::flat_hash_map<std::string_view, std::vector<const Item*>> calls_of_op_;
  absl::flat_hash_map<std::string, size_t> signature_counts_;
};

}  // namespace graphopt
