// Changes what a training program saves. An edit applies to both of its graphs, or to neither.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <functional>
#include <vector>

#include "rewrite/rewriter.h"

namespace graphopt {

inline constexpr double kMegabyte = 1 << 20;

struct Link {
  ValueId sent;      // In the forward.
  ValueId received;  // In the backward.
};

class PairEditor {
 public:
  explicit PairEditor(PassContext& context);

  Rewriter& forward() { return forward_; }
  Rewriter& backward() { return backward_; }
  // What is saved now.
  std::vector<Link> Links() const;

  // Whether the storage outlives the forward anyway, as an input's or a result's does.
  bool IsHeldByCaller(ValueId sent);
  // Whether the value may change between the forward's making it and the backward's reading it.
  bool MayChange(const Link& link);
  // The refusal for a link that may change.
  Outcome RefuseAsWritten(const Link& link);
  // Whether the backward reads a symbol off this value's shape, and off no other.
  bool IsOnlySourceOfSymbol(ValueId received) const;
  NodeId FirstUser(absl::Span<const ValueId> received) const;
  // The node after the last one that reads `sent` or a view of it, other than the output.
  NodeId AfterLastUse(ValueId sent) const;

  // Stages the saving of a value of the forward, and returns it as the backward gets it.
  Arg Save(const Arg& sent);
  // Commits both graphs if `edit` applies, and reports its outcome for the value `subject`.
  bool Try(ValueId subject, const std::function<Outcome()>& edit);
  // Stops saving the tensors that the backward no longer reads.
  void Finish();
  // For an edit that replaces values of the forward, which may be saved themselves.
  void FollowReplacements();

 private:
  OriginId ReaderOfInput(ValueId value) const;

  PassContext& context_;
  Module& module_;
  Rewriter forward_, backward_;
  std::vector<Link> links_;
  size_t result_count_;
  absl::flat_hash_set<ValueId> result_storages_;
  absl::flat_hash_map<std::string_view, int> symbol_sources_;
};

}  // namespace graphopt
