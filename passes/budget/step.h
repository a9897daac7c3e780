// A training step as the memory planner sees it: calls that read and make buffers, with the views
// folded away. A saved value is the same buffer in both graphs, and so is a value of the forward
// that the backward already makes again.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "passes/budget/repetition.h"
#include "passes/memory/codec.h"

namespace graphopt {

// How a buffer of the forward reaches the backward, if that needs it.
enum class Carry : uint8_t { kKeep, kEncode, kRecompute };
using Plan = std::vector<Carry>;  // By buffer.

struct TrainingStep {
  using Indices = absl::InlinedVector<int, 4>;
  static constexpr int kNone = -1, kNever = std::numeric_limits<int>::max();

  enum class Encoding : uint8_t { kBits, kSigns, kFp8 };

  struct Buffer {
    ValueId value;
    int maker = kNone;
    double bytes = 0;      // Zero for what is there before the step.
    bool is_held = false;  // By the caller, to the end: a result, a tangent or a gradient.
    bool is_saved = false;
    bool can_keep = false;
    bool can_repeat = false;
    bool is_written = false;
    std::optional<Encoding> encoding;

    // Whether the backward may make other values again from what it decodes.
    bool encodes_exactly() const { return encoding == Encoding::kBits; }
  };

  struct Call {
    NodeId node;
    NodeId recomputation;  // The backward's own, as under the user's checkpoint.
    Indices reads, makes;
    Indices overwritable;  // The buffers in which its result can lie, if they die here.
    Indices sources;       // What its repetition reads.
    double seconds = 0;
    double scratch = 0;  // The bytes that its kernel allocates for itself.
    bool is_pure = false;
    // For a code generator: whether it can be a part of its readers, and its operands' makers of
    // it.
    bool fuses_into_readers = false, fuses_operands = false;
    bool is_reduction = false;
    bool is_costly = false;  // A CPU's code would sooner store it than compute it in two loops.
  };

  explicit TrainingStep(PassContext& context);

  bool in_forward(int buffer) const { return buffer < forward_buffers; }
  // What the pair does as it stands.
  Plan PresentPlan() const;
  // After calls have changed places.
  void FindReaders();

  std::vector<Buffer> buffers;  // The forward's first.
  std::vector<Call> calls;      // Likewise. The last is the backward's output.
  // Of the forward's buffers and calls. They stand apart so that a timeline's data fit the cache.
  std::vector<Codec> codecs;
  std::vector<Repetition> repetitions;
  // By buffer of the forward, the last call of the forward and the first of the backward to read
  // it.
  std::vector<int> last_readers, first_readers;
  int forward_buffers = 0, forward_calls = 0;
  bool is_fused = false;
  double elsewhere = 0;  // The bytes that other graphs make between the forward and the backward.
  double handover = 0;   // Those of autograd's copy of a gradient whose layout is not its weight's.

  // By value; kNone for what is no tensor.
  struct Index {
    int buffer = kNone;
  };
  SideTable<ValueId, Index> of_forward, of_backward;
  SideTable<ValueId, ValueId> in_backward;  // The values of the forward that the backward has.
};

}  // namespace graphopt
