#include "runtime/simplify.h"

#include <algorithm>
#include <ranges>

namespace graphopt::tiles {
namespace {

void RemoveDeadSteps(Steps& steps) {
  std::vector<bool> is_needed(steps.buffers.size());
  std::vector<Step> live;
  for (Step& step : std::views::reverse(steps.list)) {
    if (!steps.IsShared(step.out) && !is_needed[step.out.buffer]) continue;
    for (const View& view : step.in) is_needed[view.buffer] = true;
    live.push_back(std::move(step));
  }
  steps.list.assign(std::move_iterator(live.rbegin()), std::move_iterator(live.rend()));
}

bool IsWholeInOrder(const Steps& steps, const View& view) {
  return !steps.IsShared(view) && steps.IsWhole(view) && view.is_dense();
}

void FuseRelus(Steps& steps) {
  std::vector<int> mentions(steps.buffers.size());
  for (Step& step : steps.list) {
    ++mentions[step.out.buffer];
    for (const View& view : step.in) ++mentions[view.buffer];
  }
  std::vector<Step> kept;
  std::vector<size_t> places(steps.buffers.size());  // Of each buffer's writer among the kept.
  for (Step& step : steps.list) {
    if (step.function == Function::kRelu && mentions[step.in[0].buffer] == 2 &&
        IsWholeInOrder(steps, step.in[0])) {
      Step& writer = kept[places[step.in[0].buffer]];
      if (writer.kind == Step::Kind::kMatmul && writer.function == Function::kCopy &&
          !writer.adds) {
        writer.function = Function::kRelu;
        writer.out.buffer = step.out.buffer;
        places[step.out.buffer] = places[step.in[0].buffer];
        continue;
      }
    }
    places[step.out.buffer] = kept.size();
    kept.push_back(std::move(step));
  }
  steps.list = std::move(kept);
}

void ElideCopies(Steps& steps) {
  struct Home {
    int buffer;
    int64_t offset;
  };
  std::vector<std::optional<Home>> homes(steps.buffers.size());
  std::erase_if(steps.list, [&](const Step& step) {
    if (!step.may_be_elided || !step.out.is_dense() || !IsWholeInOrder(steps, step.in[0]) ||
        homes[step.in[0].buffer])
      return false;
    homes[step.in[0].buffer] = Home{step.out.buffer, step.out.offset};
    return true;
  });
  const auto relocate = [&](View& view) {
    while (const std::optional<Home> home = homes[view.buffer]) {
      view.buffer = home->buffer;
      view.offset += home->offset;
    }
  };
  for (Step& step : steps.list) {
    relocate(step.out);
    std::ranges::for_each(step.in, relocate);
  }
}

}  // namespace

void Simplify(Steps& steps) {
  RemoveDeadSteps(steps);
  FuseRelus(steps);
  ElideCopies(steps);
}

}  // namespace graphopt::tiles
