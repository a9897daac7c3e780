#include "runtime/simplify.h"

#include <algorithm>
#include <ranges>

namespace graphopt::tiles {
namespace {

using Kind = Step::Kind;

bool IsDenseTile(const Steps& steps, const View& view) {
  return !steps.IsShared(view) && view.is_dense();
}

// Whether it is all of a scratch buffer, in order.
bool IsWholeInOrder(const Steps& steps, const View& view) {
  return IsDenseTile(steps, view) && steps.IsWhole(view) && !steps.IsStashed(view);
}

// Offers each step the earlier one that alone writes an operand, which it alone reads. If `merge`
// returns a step, that stands for both.
template <class Merge>
void MergePairs(Steps& steps, const Merge& merge) {
  const std::vector<int> mentions = steps.CountMentions();
  std::vector<size_t> last_writes(steps.buffers.size());
  std::vector<bool> is_merged(steps.list.size());
  for (size_t at = 0; at < steps.list.size(); ++at) {
    Step& step = steps.list[at];
    for (size_t i = 0; i < step.in.size(); ++i) {
      if (mentions[step.in[i].buffer] != 2 || !IsWholeInOrder(steps, step.in[i])) continue;
      const size_t from = last_writes[step.in[i].buffer];
      const auto is_unchanged = [&](const View& view) {
        return last_writes[view.buffer] <= from || steps.IsShared(view);
      };
      if (!std::ranges::all_of(steps.list[from].in, is_unchanged)) continue;
      if (std::optional<Step> merged = merge(steps, steps.list[from], step, i)) {
        step = *std::move(merged);
        is_merged[from] = true;
        break;
      }
    }
    last_writes[step.out.buffer] = at;
  }
  std::erase_if(steps.list, [&](const Step& step) { return is_merged[&step - steps.list.data()]; });
}

std::optional<Step> SumWhileMultiplying(const Steps& steps, const Step& product, const Step& sum,
                                        size_t /*operand*/) {
  const auto is_shared = [&](const View& view) { return steps.IsShared(view); };
  if (!product.Maps(Function::kMul) || sum.function != Function::kCopy || sum.may_be_elided ||
      sum.in[0] != product.out)
    return std::nullopt;
  if (sum.kind != Kind::kMap &&
      (sum.kind != Kind::kSumRows || std::ranges::any_of(product.in, is_shared)))
    return std::nullopt;
  return Step{sum.kind, sum.out, product.in, Function::kMul, sum.adds};
}

// A sum of products of tiles is a matmul, if one factor serves several results.
void PromoteProducts(Steps& steps) {
  for (Step& step : steps.list) {
    if (step.kind != Kind::kMap || step.function != Function::kMul ||
        step.out.CountRepeatingAxes() == 0)
      continue;
    const auto reuses = [&](const View& factor) {
      int64_t most = 1;
      for (int axis = 0; axis < factor.rank() && !steps.IsShared(factor); ++axis) {
        if (factor.strides[axis] == 0 && step.out.strides[axis] != 0)
          most = std::max(most, factor.extents[axis]);
      }
      return most;
    };
    if (reuses(step.in[0]) > reuses(step.in[1])) std::swap(step.in[0], step.in[1]);
    if (reuses(step.in[1]) == 1) continue;
    step.kind = Kind::kMatmul;
    step.function = Function::kCopy;
    step.in.push_back(Steps::Zero().BroadcastTo(step.out.extents));
  }
}

std::optional<Step> MapWhileStoring(const Steps& steps, const Step& matmul, const Step& map,
                                    size_t operand) {
  if (matmul.kind != Kind::kMatmul || matmul.function != Function::kCopy || matmul.adds ||
      !steps.IsShared(matmul.in[0]) || !IsDenseTile(steps, map.out))
    return std::nullopt;
  const bool masks = map.Maps(Function::kZeroIfAtMost) && operand == 0 &&
                     map.in[2] == Steps::Zero().BroadcastTo(map.out.extents);
  const bool is_binary = map.Maps(Function::kAdd) || map.Maps(Function::kMul) || masks;
  if (is_binary ? !IsDenseTile(steps, map.in[1 - operand]) : !map.Maps(Function::kRelu))
    return std::nullopt;
  const auto as_the_result = [&](const View& view) {
    return View{view.buffer, view.offset + matmul.out.offset, matmul.out.extents,
                matmul.out.strides};
  };
  Step merged{Kind::kMatmul, as_the_result(map.out), matmul.in, map.function};
  if (is_binary) merged.in.push_back(as_the_result(map.in[1 - operand]));
  return merged;
}

// The part of a concat is made in its place, and any other copy is read from its source.
void ElideCopies(Steps& steps) {
  std::vector<int> writes_left(steps.buffers.size());
  for (const Step& step : steps.list) ++writes_left[step.out.buffer];
  const std::vector<int> writes = writes_left;
  std::vector<std::optional<View>> homes(steps.buffers.size());
  const auto moves = [&](const View& whole, const View& home) {
    if (!IsWholeInOrder(steps, whole) || homes[whole.buffer] || !IsDenseTile(steps, home))
      return false;
    homes[whole.buffer] = home;
    return true;
  };
  std::erase_if(steps.list, [&](const Step& step) {
    --writes_left[step.out.buffer];
    if (!step.Maps(Function::kCopy)) return false;
    if (step.may_be_elided) return moves(step.in[0], step.out);
    return writes[step.out.buffer] == 1 && writes_left[step.in[0].buffer] == 0 &&
           moves(step.out, step.in[0]);
  });
  const auto relocate = [&](View& view) {
    while (const std::optional<View>& home = homes[view.buffer]) {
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

void RemoveDeadSteps(Steps& steps) {
  std::vector<bool> is_needed(steps.buffers.size());
  std::vector<bool> is_live(steps.list.size());
  for (const Step& step : std::views::reverse(steps.list)) {
    const bool shows =
        steps.IsShared(step.out) || steps.IsStashed(step.out) || step.kind == Kind::kLookUp;
    if (!shows && !is_needed[step.out.buffer]) continue;
    for (const View& view : step.in) is_needed[view.buffer] = true;
    is_live[&step - steps.list.data()] = true;
  }
  std::erase_if(steps.list, [&](const Step& step) { return !is_live[&step - steps.list.data()]; });
}

void Simplify(Steps& steps) {
  RemoveDeadSteps(steps);
  MergePairs(steps, SumWhileMultiplying);
  PromoteProducts(steps);
  MergePairs(steps, MapWhileStoring);
  ElideCopies(steps);
}

}  // namespace graphopt::tiles
