// Reads a graph's views as views, and builds concats from them.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <vector>

#include "passes/layout/view.h"
#include "rewrite/rewriter.h"

namespace graphopt {

enum class ConcatKind : uint8_t { kCat, kStack };

// Whether the algebra can see through the node.
bool IsLayoutOp(const Graph& graph, NodeId node);

// The indices that one result of a split, unbind, slice or select takes from its operand.
struct Slice {
  int axis;
  Size start, length, step = 1;
  bool drops_axis = false;
};

class Layout {
 public:
  explicit Layout(Rewriter& rewriter) : rewriter_(rewriter), graph_(rewriter.graph()) {}

  // `value` as a view of the furthest source that still holds its elements at `reader`.
  // It looks through at most `links` views.
  View Describe(ValueId value, NodeId reader, size_t links = SIZE_MAX);
  std::optional<Slice> SliceOf(ValueId value);

  // A concat's operands, with neighbours that make one view merged.
  struct Part {
    size_t first, count;
    std::optional<View> view;  // None for operands that stay as they are.
  };
  std::vector<Part> Merge(absl::Span<const ValueId> operands, ConcatKind concat, int axis,
                          NodeId reader);
  // A lone view is emitted as a view unless `fresh`. Anything else is a copy.
  Arg Emit(const std::vector<Part>& parts, absl::Span<const ValueId> operands, ConcatKind concat,
           int axis, bool fresh = false);

  // Declines if a custom op would notice that the value's gradient has become a slice.
  void RequireUnseenGradient(ValueId value);
  // The concat, with as few copies and calls as may be. It is a view if it can be.
  Arg EmitConcat(absl::Span<const ValueId> operands, ConcatKind concat, int axis, NodeId reader);
  // If all operands are the same permute or unsqueeze of something, a concat of those things.
  std::optional<Arg> ConcatBeforeViews(absl::Span<const ValueId> operands, ConcatKind concat,
                                       int axis, NodeId reader);

 private:
  bool CanSeeThrough(ValueId value, NodeId reader);
  bool MayCopyCallers(ValueId value);
  bool Apply(ValueId value, View& view);
  std::optional<View> Restack(absl::Span<const ValueId> operands, int axis, NodeId reader);
  const Shape& OffsetsOf(NodeId split);

  Rewriter& rewriter_;
  const Graph& graph_;
  absl::flat_hash_map<NodeId, Shape> offsets_;
};

}  // namespace graphopt
