// Words for a refusal, which name the line that stands in the way.
#pragma once

#include <string>

#include "rewrite/pass.h"

namespace graphopt {

class Blame {
 public:
  Blame(const Module& module, Unit& unit) : module_(module), unit_(unit) {}

  // "model.py:41", or without a location "node 'y'".
  std::string Where(NodeId node) const;
  // For a node that has effects: "written in place at model.py:41", or the like.
  std::string Effect(NodeId node) const;
  // The same for the last node that may write the value.
  std::string Write(ValueId value) const;
  // The same for the nearest barrier that comes before `later`, and after `earlier`.
  std::string Barrier(NodeId earlier, NodeId later) const;
  // Who sees the value's strides: "the view at model.py:41", or the like.
  std::string Observer(ValueId value) const;
  // "the mul at model.py:41".
  std::string Call(NodeId node) const;
  // Why `Storage::CanShare` says no: "it is returned", or the like.
  std::string Sharing(ValueId value, ValueId other) const;

 private:
  bool IsForward() const { return module_.backward && &unit_.graph == &module_.graph; }

  const Module& module_;
  Unit& unit_;
};

}  // namespace graphopt
