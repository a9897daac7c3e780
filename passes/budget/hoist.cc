#include "passes/budget/hoist.h"

#include <algorithm>
#include <numeric>

namespace graphopt {

void HoistFreeingCalls(TrainingStep& step) {
  const int count = static_cast<int>(step.calls.size());
  std::vector<int> last_readers(step.buffers.size());
  for (int index = step.forward_calls; index < count; ++index) {
    for (const int read : step.calls[index].reads) last_readers[read] = index;
  }

  // Each call's place is that of the call which it must follow, or its own.
  std::vector<int> places(count), busy_until(step.buffers.size(), step.forward_calls);
  std::iota(places.begin(), places.end(), 0);
  for (int index = step.forward_calls; index < count - 1; ++index) {
    const TrainingStep::Call& call = step.calls[index];
    bool can_move = call.is_pure;
    double freed = 0;
    int earliest = step.forward_calls;
    for (const int read : call.reads) {
      const TrainingStep::Buffer& buffer = step.buffers[read];
      // To read a saved value sooner might be to recompute it sooner.
      can_move &= !buffer.is_written && !(step.in_forward(read) && buffer.bytes > 0);
      if (last_readers[read] == index && !buffer.is_held) freed += buffer.bytes;
      if (buffer.bytes > 0 || buffer.maker != TrainingStep::kNone)
        earliest = std::max(earliest, busy_until[read]);
    }
    for (const int made : call.makes) freed -= step.buffers[made].bytes;
    if (can_move && freed > 0) places[index] = earliest;
    for (const auto* buffers : {&call.reads, &call.makes}) {
      for (const int each : *buffers) busy_until[each] = std::max(busy_until[each], places[index]);
    }
  }

  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int index) { return places[index]; });
  std::vector<TrainingStep::Call> calls;
  for (const int index : order) {
    for (const int made : step.calls[index].makes) step.buffers[made].maker = std::ssize(calls);
    calls.push_back(std::move(step.calls[index]));
  }
  step.calls = std::move(calls);
  step.FindReaders();
}

}  // namespace graphopt
