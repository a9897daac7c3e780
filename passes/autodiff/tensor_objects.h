// Eager PyTorch's tensors, which alias and change, in terms of a tape's values, which do neither.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "passes/autodiff/tape.h"

namespace graphopt {

// Its Refs number tensor objects. It applies autocast, and takes ops that write.
class TensorObjects final : public Builder {
 public:
  TensorObjects(Tape& tape, Pool& pool) : Builder(tape.ops()), tape_(tape), pool_(pool) {}

  Arg AddFresh(ValueId value);
  Arg AddInput(ValueId value);
  // Its storage is shared in a way that we cannot follow, so a write to it is refused.
  void Pin(const Arg& object) { RootOf(object).is_pinned = true; }

  void set_mode(Mode mode) { mode_ = mode; }
  const Type& type(Ref ref) const override { return *objects_[ref.index].type; }
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;

  // What the object holds now.
  ValueId Read(const Arg& object);
  // Gives an object that was just made the strides of `like`.
  void Restride(const Arg& object, const Type& like);
  // After this, reading a view of an input gives a view of the input itself again.
  void StoreWrittenInputs();

 private:
  struct View {
    const Op* op;
    Args args;  // The first is the object that it views.
    size_t result;
    bool is_tracked;  // False for a detach, or under no_grad.
  };
  struct Object {
    ValueId value;
    const Type* type;      // With `requires_grad`, which the tape's types lack.
    uint32_t root;         // The object that owns the storage.
    uint32_t version = 0;  // Of the root's writes, how many `value` reflects.
    std::optional<View> view;
    ValueId input;  // Of a root that belongs to the caller.
    bool is_pinned = false;
  };

  Object& Of(const Arg& object) { return objects_[object.get<Ref>().index]; }
  Object& RootOf(const Arg& object) { return objects_[Of(object).root]; }
  void Hold(Object& object, ValueId value);
  Args ValuesOf(Args args);
  Arg Record(const Invocation& call, bool may_view);
  void Write(const Arg& target, const Arg& source);
  Arg WithStrides(const Arg& value, const Type& like);

  Tape& tape_;
  Pool& pool_;
  Mode mode_;
  std::deque<Object> objects_;
};

}  // namespace graphopt
