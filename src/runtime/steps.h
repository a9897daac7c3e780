// What is done to each tile, as a list of loops over views. It knows no op.
#pragma once

#include <vector>

#include "kernels/tiles/kernels.h"
#include "runtime/lookups.h"
#include "runtime/view.h"

namespace graphopt::tiles {

// One of the tensors that a run is given.
struct Slot {
  enum Role : uint8_t {
    kOperand,       // As the forward saw it.
    kSavedOperand,  // As it is now, which is how autograd reads what it saved.
    kResult,        // Or its gradient, in a backward.
    kOperandGradient,
    kStash,  // One vector, with what the forward leaves for the backward, tile after tile.
    kRoles,
  };
  Role role = kOperand;
  int index = 0;
  int row_axis = -1;
};

struct Buffer {
  enum class Kind : uint8_t { kTile, kConstants, kWeight, kWeightGradient };
  Kind kind;
  int64_t count = 0;  // Of elements.
  Slot slot;
  bool awaits_load = false;
  // Of a tile that the forward leaves for the backward: its first element's place in the stash.
  std::optional<int64_t> stashed_at;
};

// All its views have the same extents.
struct Step {
  // The scheduler makes outer products, of the sums of rows that it pays for.
  enum class Kind : uint8_t {
    kLoad,
    kStore,
    kMap,
    kMatmul,
    kSumRows,
    kOuterProduct,
    kLookUp,
    kAddToTable
  };
  Kind kind;
  View out;
  absl::InlinedVector<View, 3> in;  // As its kernel takes them.
  Function function = Function::kCopy;
  bool adds = false;
  bool may_be_elided = false;  // A copy whose source could as well be made in its place.
  Slot slot;
  Table table;

  // Whether it is a plain map of that function, which neither adds nor sums.
  bool Maps(Function wanted) const {
    return kind == Kind::kMap && function == wanted && !adds && out.CountRepeatingAxes() == 0;
  }
};

// Where a sum goes. It is summed over the axes along which `view` is broadcast.
struct Destination {
  View view;
  bool adds = false;  // To what is there.
};

// Operands broadcast against each other, and against where the result goes.
class Steps {
 public:
  View NewTile(Extents extents);
  View Constant(double value);
  static View Zero() { return {}; }
  View Constants(const std::vector<float>& values, Extents extents);
  // Rows are loaded where a step first needs them.
  View Import(Slot slot, Extents extents);
  void Store(Slot slot, View view);

  View Map(Function function, absl::InlinedVector<View, 3> in);
  void MapInto(const View& out, Function function, absl::InlinedVector<View, 3> in);
  // The source must not change afterwards, and nor must the copy.
  void Place(const View& out, const View& source);
  void Sum(const Destination& out, const View& terms);
  void SumProducts(const Destination& out, View a, View b, const View& bias = Zero());

  // A table's view is that of its first row.
  void UseTable(Step::Kind kind, const Table& table, const View& out, const View& in,
                const View& indices) {
    Append({.kind = kind, .out = out, .in = {in, indices}, .table = table});
  }

  bool IsShared(const View& view) const { return buffers[view.buffer].kind != Buffer::Kind::kTile; }
  bool IsStashed(const View& view) const { return buffers[view.buffer].stashed_at.has_value(); }
  // Whether it has each element of its buffer once.
  bool IsWhole(const View& view) const {
    return view.count() == buffers[view.buffer].count && view.CountRepeatingAxes() == 0;
  }

  // How many steps' views are of each buffer.
  std::vector<int> CountMentions() const;

  std::vector<Buffer> buffers = {{Buffer::Kind::kConstants}};
  std::vector<float> constants = {0};
  std::vector<Step> list;
  int64_t stashed_elements = 0;

 private:
  View AsTile(const View& view) { return IsShared(view) ? Map(Function::kCopy, {view}) : view; }
  void Append(Step step, const View* zeroed_first = nullptr);
};

}  // namespace graphopt::tiles
