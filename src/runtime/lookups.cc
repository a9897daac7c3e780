#include "runtime/lookups.h"

namespace graphopt::tiles {
namespace {

// Calls `visit` with each lane's index, and with where its elements start in the table and the
// tile.
template <class Visit>
bool ForEachLane(const Table& table, const Loops& loops, const Pointers& start, int64_t lanes,
                 int64_t rows, Place table_place, const Visit& visit) {
  const auto line = [&](Place place, int64_t o) {
    return start[place] + o * loops.matrices[place].outer;
  };
  for (int64_t o = 0; o < loops.outer; ++o) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const float number = lane < rows ? line(kB, o)[lane] : 0;
      if (!(number >= 0 && number < static_cast<float>(table.height))) return false;
      const auto index = static_cast<int64_t>(number);
      visit(index, line(table_place, o) + index * table.stride,
            line(table_place == kA ? kOut : kA, o) + lane);
    }
  }
  return true;
}

}  // namespace

bool LookUp(const Table& table, const Loops& loops, const Pointers& start, int64_t rows) {
  const int64_t count = loops.inner, from = loops.matrices[kA].inner,
                to = loops.matrices[kOut].inner;
  // Stale lanes could decay to subnormal numbers, which are slow.
  return ForEachLane(table, loops, start, WholeChunks(rows), rows, kA,
                     [=](int64_t, const float* row, float* tile) {
                       for (int64_t i = 0; i < count; ++i) tile[i * to] = row[i * from];
                     });
}

bool AddToTable(const Table& table, const Loops& loops, const Pointers& start, int64_t rows) {
  const int64_t count = loops.inner, from = loops.matrices[kA].inner,
                to = loops.matrices[kOut].inner;
  return ForEachLane(table, loops, start, rows, rows, kOut,
                     [&](int64_t index, float* row, const float* tile) {
                       if (index == table.padding) return;
                       for (int64_t i = 0; i < count; ++i) row[i * to] += tile[i * from];
                     });
}

}  // namespace graphopt::tiles
