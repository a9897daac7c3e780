// Which values may share storage, and who writes or sees each storage.
//
// Values that may alias are merged into one class, so every answer errs on the careful side. The
// rewriter keeps the facts current as it commits.
#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace graphopt {

class Storage {
 public:
  // A subgraph's inputs may be anything, so they all may alias.
  Storage(const Graph& graph, bool is_subgraph);

  // The same value for all that may share storage with `value`.
  ValueId Root(ValueId value);

  bool IsWritten(ValueId value) { return static_cast<bool>(Of(value).last_write); }
  // It may have been erased since.
  NodeId LastWrite(ValueId value) { return Of(value).last_write; }
  bool IsWrittenAfter(ValueId value, NodeId node);
  // It is returned, or something that we cannot see into may hold on to it.
  bool Escapes(ValueId value) { return Of(value).escapes; }
  // A barrier gets it, and may change even its shape.
  bool IsExposed(ValueId value) { return exposed_ && Root(value) == Root(exposed_); }
  // This very value is an operand of the output.
  bool IsReturned(ValueId value) { return is_returned_[value]; }
  // It belongs to the caller: an input or an attribute.
  bool IsExternal(ValueId value) { return Of(value).is_external; }

  bool IsHeldByCaller(ValueId value) { return IsExternal(value) || Escapes(value); }

  // An op without rules that gets this very value or a view of it, and so may see where in its
  // storage it lies. It may have been erased since.
  NodeId OffsetObserver(ValueId value) { return offset_observers_[value]; }
  // A call for which autograd may save this very value or a view of it. It too may be erased.
  NodeId Saver(ValueId value) { return savers_[value]; }
  // Whether autograd would newly save a tensor of the caller's, if `value` became a view of
  // `other`. The caller may write to that before the backward.
  bool WouldSaveCallers(ValueId value, ValueId other) {
    return Saver(value) && IsHeldByCaller(other) && Root(value) != Root(other);
  }

  // Whether no barrier stands between two nodes.
  bool InSameRegion(NodeId a, NodeId b) { return regions_[a] == regions_[b]; }

  // Whether nobody could tell if `value` shared its storage with `other`, which equals it where
  // `value` is defined.
  bool CanShare(ValueId value, ValueId other);

  void OnInsert(NodeId node);
  void OnReplace(ValueId old_value, ValueId new_value);

 private:
  struct Class {
    ValueId parent;  // None in a root, which alone has the other fields.
    NodeId last_write;
    uint32_t last_region = 0;  // Of any use.
    bool escapes = false;
    bool is_external = false;
  };

  Class& Of(ValueId value) {
    Class& own = classes_[value];
    return own.parent ? classes_[Root(value)] : own;
  }
  void Merge(ValueId a, ValueId b);
  NodeId Later(NodeId a, NodeId b) const;
  void Record(NodeId node, const Effects& effects);
  void Expose(ValueId value, NodeId barrier);
  void MarkWithSources(SideTable<ValueId, NodeId>& marks, ValueId value, NodeId reader);

  const Graph& graph_;
  SideTable<ValueId, Class> classes_;
  SideTable<NodeId, uint32_t> regions_;  // How many barriers come before.
  SideTable<ValueId, bool> is_returned_;
  SideTable<ValueId, NodeId> offset_observers_, savers_;
  ValueId exposed_;
};

}  // namespace graphopt
