#include "runtime/schedule.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/simplify.h"

namespace graphopt::tiles {
namespace {

using Kind = Step::Kind;

// In flops of a matmul, fitted with AVX2. An exponential takes longer, but so does a stock one.
constexpr double kFlopsOfCall = 20, kFlopsOfMove = 6, kFlopsOfMap = 3, kFlopsOfLookup = 50;

// Of an element of a thin outer product, against one of a matmul.
constexpr int64_t kCostOfSummingRows = 2;

double FlopsOfElement(Kind kind) {
  if (kind == Kind::kLookUp || kind == Kind::kAddToTable) return kFlopsOfLookup;
  return kind == Kind::kMatmul || kind == Kind::kOuterProduct ? 2 : kFlopsOfMap;
}

// Instructions have 32 bits for each number.
int32_t Narrow(int64_t floats) {
  if (!std::in_range<int32_t>(floats)) GiveUp("it is too large for a tile");
  return static_cast<int32_t>(floats);
}

// Joins the neighbours that one loop can do the work of.
LoopNest Coalesce(const LoopNest& loops) {
  LoopNest joined;
  for (const Loop& loop : loops) {
    const auto continues = [&](int64_t outer, int64_t inner) {
      return outer == inner * loop.count;
    };
    if (joined.empty() || !std::ranges::equal(joined.back().strides, loop.strides, continues)) {
      joined.push_back(loop);
    } else {
      joined.back() = {joined.back().count * loop.count, loop.strides};
    }
  }
  return joined;
}

// Removes the longest loop along which the matrix at `place` stays where it is. If that is an
// operand the result must move, since a kernel holds its block of sums in registers.
Loop TakeLongest(LoopNest& loops, int place) {
  const auto length = [&](const Loop& loop) {
    return loop.strides[place] == 0 && (place == 0 || loop.strides[0] != 0) ? loop.count : 0;
  };
  const auto longest = std::ranges::max_element(loops, {}, length);
  if (longest == loops.end() || length(*longest) == 0) return {};
  const Loop loop = *longest;
  loops.erase(longest);
  return loop;
}

Loop TakeLast(LoopNest& loops) {
  if (loops.empty()) return {};
  const Loop loop = loops.back();
  loops.pop_back();
  return loop;
}

class Scheduler {
 public:
  Scheduler(const Steps& steps, Schedule& schedule)
      : steps_(steps),
        schedule_(schedule),
        places_(steps.buffers.size()),
        last_uses_(steps.buffers.size()) {}

  void Run() {
    for (const Step& step : steps_.list) {
      last_uses_[step.out.buffer] = &step;
      for (const View& view : step.in) last_uses_[view.buffer] = &step;
    }
    for (const Step& step : steps_.list) {
      schedule_.instructions.push_back(Translate(step));
      Release(step.out.buffer, step);
      for (const View& view : step.in) Release(view.buffer, step);
    }
  }

 private:
  using Address = Instruction::Address;

  int64_t ScaleOf(const View& view) const { return steps_.IsShared(view) ? 1 : kRows; }

  // The space that was freed last is still in the cache.
  Address Allocate(const Buffer& buffer) {
    if (buffer.kind == Buffer::Kind::kConstants) return {kConstants};
    if (buffer.stashed_at) return {kStash, Narrow(*buffer.stashed_at * kRows)};
    if (buffer.kind != Buffer::Kind::kTile) {
      auto& slots =
          buffer.kind == Buffer::Kind::kWeight ? schedule_.weights : schedule_.weight_gradients;
      slots.push_back(buffer.slot);
      return {kFirstWeight + static_cast<int>(slots.size()) - 1};
    }
    std::vector<int64_t>& free = free_[buffer.count];
    if (free.empty()) {
      free.push_back(schedule_.scratch_floats);
      schedule_.scratch_floats += buffer.count * kRows;
    }
    const int64_t offset = free.back();
    free.pop_back();
    return {kScratch, Narrow(offset)};
  }

  void Release(int buffer, const Step& step) {
    if (last_uses_[buffer] != &step || places_[buffer].base != kScratch) return;
    last_uses_[buffer] = nullptr;
    free_[steps_.buffers[buffer].count].push_back(places_[buffer].offset);
  }

  Address AddressOf(const View& view) {
    Address& place = places_[view.buffer];
    if (place.base == kNowhere) place = Allocate(steps_.buffers[view.buffer]);
    return {place.base, Narrow(place.offset + view.offset * ScaleOf(view))};
  }

  // Those that sum go innermost.
  LoopNest LoopsOf(const Step& step) const {
    LoopNest loops;
    for (int axis = 0; axis < step.out.rank(); ++axis) {
      if (step.out.extents[axis] == 1) continue;
      Loop& loop = loops.emplace_back(Loop{step.out.extents[axis]});
      loop.strides[0] = step.out.strides[axis] * ScaleOf(step.out);
      for (size_t i = 0; i < step.in.size(); ++i)
        loop.strides[i + 1] = step.in[i].strides[axis] * ScaleOf(step.in[i]);
    }
    std::ranges::stable_partition(loops, [](const Loop& loop) { return loop.strides[0] != 0; });
    return Coalesce(loops);
  }

  // Sends the result to sums of its own, in which the last loop is dense and `width` long.
  void Redirect(Instruction& instruction, LoopNest& loops, int64_t width) {
    const Address gradient =
        std::exchange(instruction.addresses[0], {kSums, Narrow(schedule_.sums_floats)});
    Flush flush{gradient.base - kFirstWeight, gradient.offset, schedule_.sums_floats};
    int64_t size = 1;
    for (Loop& loop : std::views::reverse(loops)) {
      const bool is_last = &loop == &loops.back();
      if (loop.strides[0] == 0 && !is_last) continue;
      if (loop.count > 1)
        flush.loops.insert(flush.loops.begin(), {loop.count, {loop.strides[0], size}});
      loop.strides[0] = size;
      size *= is_last ? width : loop.count;
    }

    flush.loops = Coalesce(flush.loops);
    schedule_.sums_floats += WholeChunks(size);
    schedule_.flushes.push_back(std::move(flush));
  }

  // Any row of a table may get a gradient, so its sums are laid out as it is.
  void RedirectTable(const Step& step, Instruction& instruction) {
    const Address gradient = instruction.addresses[kOut];
    const auto [sums, is_new] = table_sums_.try_emplace(step.out.buffer, schedule_.sums_floats);
    instruction.addresses[kOut] = {kSums, Narrow(sums->second + gradient.offset)};
    if (!is_new) return;
    const int64_t count = steps_.buffers[step.out.buffer].count;
    schedule_.flushes.push_back({gradient.base - kFirstWeight, 0, sums->second, {{count, {1, 1}}}});
    schedule_.sums_floats += WholeChunks(count);
  }

  // The operand that fills the lanes is padded and transposed, so that must pay.
  bool OrderOuterProduct(Instruction& instruction, LoopNest& all) {
    LoopNest loops = all;
    Loop wide = TakeLongest(loops, kA), tall = TakeLongest(loops, kB);
    const auto cost = [](const Loop& height, const Loop& width) {
      return height.count * WholeChunks(width.count) + 4 * width.count;
    };
    if (std::min(cost(tall, wide), cost(wide, tall)) >=
        kCostOfSummingRows * tall.count * wide.count)
      return false;
    const bool swaps = cost(wide, tall) < cost(tall, wide);
    if (swaps) std::swap(tall, wide);
    loops.insert(loops.end(), {tall, wide});
    if (swaps) {
      std::swap(instruction.addresses[kA], instruction.addresses[kB]);
      for (Loop& loop : loops) std::swap(loop.strides[kA], loop.strides[kB]);
    }
    Redirect(instruction, loops, WholeChunks(wide.count));
    all = std::move(loops);
    return true;
  }

  // The last two become the kernel's.
  LoopNest OrderLoops(const Step& step, Instruction& instruction) {
    LoopNest loops = LoopsOf(step);
    if (step.kind == Kind::kMatmul) {
      const Loop inner = TakeLongest(loops, kOut), outer = TakeLongest(loops, kB);
      loops.insert(loops.end(), {outer, inner});
    } else if (step.kind == Kind::kLookUp || step.kind == Kind::kAddToTable) {
      const Loop columns = TakeLongest(loops, kB);
      loops.push_back(columns);
      instruction.index = static_cast<int>(schedule_.tables.size());
      schedule_.tables.push_back(step.table);
      if (step.kind == Kind::kAddToTable) RedirectTable(step, instruction);
    } else if (step.kind == Kind::kSumRows) {
      if (step.function == Function::kMul && OrderOuterProduct(instruction, loops)) {
        instruction.kind = Kind::kOuterProduct;
        return loops;
      }
      std::ranges::stable_sort(
          loops, {}, [](const Loop& loop) { return loop.strides[kOut] != 0 ? loop.count : 0; });
      if (loops.empty()) loops.emplace_back();
      Redirect(instruction, loops, loops.back().count);
    }
    return loops;
  }

  Instruction Translate(const Step& step) {
    Instruction instruction{step.kind};
    if (step.kind == Kind::kLoad || step.kind == Kind::kStore) {
      schedule_.flops_per_row += static_cast<double>(step.out.count()) * kFlopsOfMove;
      instruction.addresses[0] = AddressOf(step.kind == Kind::kLoad ? step.out : step.in[0]);
      instruction.index = static_cast<int>(schedule_.transfers.size());
      schedule_.transfers.push_back(step.slot);
      return instruction;
    }
    instruction.addresses[0] = AddressOf(step.out);
    for (size_t i = 0; i < step.in.size(); ++i)
      instruction.addresses[i + 1] = AddressOf(step.in[i]);
    LoopNest loops = OrderLoops(step, instruction);
    const Loop inner = TakeLast(loops), outer = TakeLast(loops);
    Loops& kernel = instruction.kernel_loops;
    kernel = {.outer = Narrow(outer.count),
              .inner = Narrow(inner.count),
              .function = step.function,
              .adds = step.adds};
    for (size_t i = 0; i <= step.in.size(); ++i) {
      kernel.matrices[i] = {Narrow(outer.strides[i]), Narrow(inner.strides[i]),
                            i > 0 && steps_.IsShared(step.in[i - 1])};
    }
    const int64_t calls = step.out.count() / (outer.count * inner.count);
    schedule_.flops_per_row +=
        kFlopsOfCall * static_cast<double>(calls) +
        static_cast<double>(step.out.count()) * FlopsOfElement(instruction.kind);
    instruction.outer_loops = std::move(loops);
    return instruction;
  }

  const Steps& steps_;
  Schedule& schedule_;
  std::vector<Address> places_;  // By buffer, like the next.
  std::vector<const Step*> last_uses_;
  absl::flat_hash_map<int, int64_t> table_sums_;             // By the gradient's buffer.
  absl::flat_hash_map<int64_t, std::vector<int64_t>> free_;  // By the count of elements.
};

}  // namespace

Schedule::Schedule(Steps steps) {
  Simplify(steps);
  Scheduler(steps, *this).Run();
  constants = std::move(steps.constants);
  stash_floats = steps.stashed_elements * kRows;
}

}  // namespace graphopt::tiles
