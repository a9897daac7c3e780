#include "runtime/execute.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>

#include "runtime/prefetcher.h"
#include "runtime/transfer.h"

namespace graphopt::tiles {
namespace {

// About twenty microseconds.
constexpr double kMinFlopsPerPart = 1e6;

// Each calling thread keeps its memory, since fresh pages take longer than a small region does.
float* Workspace(int64_t floats) {
  struct alignas(64) Line {
    float floats[kChunk];
  };
  thread_local std::vector<Line> lines;
  if (const size_t needed = floats / kChunk + 1; lines.size() < needed)
    lines = std::vector<Line>(needed);
  return reinterpret_cast<float*>(lines.data());
}

template <class Body>
void ForEachIteration(absl::Span<const Loop> loops, Pointers at, const Body& body) {
  if (loops.empty()) return body(at);
  for (int64_t i = 0; i < loops[0].count; ++i) {
    ForEachIteration(loops.subspan(1), at, body);
    for (size_t k = 0; k < at.size(); ++k) at[k] += loops[0].strides[k];
  }
}

void AddTo(float* __restrict to, int64_t to_step, const float* __restrict from, int64_t from_step,
           int64_t count) {
  int64_t i = 0;
  // A fixed length is what vectorizes at -O2.
  for (; to_step == 1 && from_step == 1 && i + kChunk <= count; i += kChunk) {
    for (int64_t k = 0; k < kChunk; ++k) to[i + k] += from[i + k];
  }
  for (; i < count; ++i) to[i * to_step] += from[i * from_step];
}

class Execution {
 public:
  Execution(const Schedule& schedule, const Tensors& tensors, const Kernels& kernels, int parts)
      : schedule_(schedule),
        tensors_(tensors),
        kernels_(kernels),
        parts_(parts),
        bases_per_part_(kFirstWeight + std::ssize(schedule.weights)) {
    transfers_.reserve(schedule.transfers.size());
    for (const Slot& slot : schedule.transfers)
      transfers_.emplace_back(TensorOf(slot), slot.row_axis);
    bases_.reserve(parts * bases_per_part_);
    bases_ = {nullptr, nullptr, const_cast<float*>(schedule.constants.data()), nullptr, nullptr};
    for (const Slot& slot : schedule.weights) {
      const TensorView& weight = TensorOf(slot);
      bases_.push_back(DenseFloatsFor(weight));
      if (bases_.back() != weight.data) ReadAll(weight, bases_.back());
    }
    const int64_t floats = schedule.scratch_floats + schedule.sums_floats;
    float* workspace = Workspace(parts * floats);
    bases_.resize(parts * bases_per_part_);
    for (int part = 0; part < parts; ++part) {
      if (part > 0) std::copy_n(BasesOf(0), bases_per_part_, BasesOf(part));
      BasesOf(part)[kScratch] = workspace + part * floats;
      BasesOf(part)[kSums] = workspace + part * floats + schedule.scratch_floats;
    }
  }

  // Each part takes the same tiles on every run.
  void RunPart(int part, int64_t rows) {
    float** bases = BasesOf(part);
    std::fill_n(bases[kSums], schedule_.sums_floats, 0);
    const int64_t tiles = CountTiles(rows);
    for (int64_t tile = tiles * part / parts_; tile < tiles * (part + 1) / parts_; ++tile) {
      if (schedule_.stash_floats > 0)
        bases[kStash] =
            static_cast<float*>(TensorOf({Slot::kStash}).data) + tile * schedule_.stash_floats;
      const int64_t first = tile * kRows, count = std::min(kRows, rows - first);
      Prefetcher next(schedule_.instructions.size());
      if (const int64_t left = rows - first - kRows; left > 0) {
        for (const Transfer& transfer : transfers_)
          next.Add(std::as_bytes(transfer.Span(first + kRows, std::min(kRows, left))));
        next.Add(std::as_bytes(
            std::span(bases[kStash] + schedule_.stash_floats, schedule_.stash_floats)));
      }
      for (const Instruction& instruction : schedule_.instructions) {
        next.Advance();
        Run(instruction, bases, first, count);
      }
    }
  }

  void Finish() {
    if (has_bad_index_) throw BadIndex();
    float* sums = BasesOf(0)[kSums];
    for (int part = 1; part < parts_; ++part)
      AddTo(sums, 1, BasesOf(part)[kSums], 1, schedule_.sums_floats);
    std::vector<float*> gradients;
    for (const Slot& slot : schedule_.weight_gradients)
      std::fill_n(gradients.emplace_back(DenseFloatsFor(TensorOf(slot))),
                  CountElements(TensorOf(slot)), 0);
    for (const Flush& flush : schedule_.flushes)
      Add(flush, {gradients[flush.gradient] + flush.gradient_offset, sums + flush.sums_offset});
    for (size_t i = 0; i < gradients.size(); ++i) {
      const TensorView& gradient = TensorOf(schedule_.weight_gradients[i]);
      if (gradients[i] != gradient.data) WriteAll(gradients[i], gradient);
    }
  }

 private:
  const TensorView& TensorOf(const Slot& slot) const { return tensors_[slot.role][slot.index]; }
  float** BasesOf(int part) { return bases_.data() + part * bases_per_part_; }

  // Its own memory, if that is in the kernels' form.
  float* DenseFloatsFor(const TensorView& tensor) {
    if (IsDenseFloat(tensor)) return static_cast<float*>(tensor.data);
    return copies_.emplace_back(std::make_unique_for_overwrite<float[]>(CountElements(tensor)))
        .get();
  }

  void Run(const Instruction& instruction, float* const* bases, int64_t first, int64_t rows) {
    Pointers start;
#pragma GCC unroll 5
    for (size_t k = 0; k < start.size(); ++k)
      start[k] = bases[instruction.addresses[k].base] + instruction.addresses[k].offset;
    const Loops& loops = instruction.kernel_loops;
    Kernel kernel = nullptr;
    switch (instruction.kind) {
      case Step::Kind::kLoad:
        return transfers_[instruction.index].Load(kernels_, first, rows, start[kOut]);
      case Step::Kind::kStore:
        return transfers_[instruction.index].Store(kernels_, first, rows, start[kOut]);
      case Step::Kind::kLookUp:
      case Step::Kind::kAddToTable:
        return UseTable(instruction, start, rows);
      case Step::Kind::kMap:
        kernel = kernels_.maps[static_cast<size_t>(loops.function)];
        break;
      case Step::Kind::kMatmul:
        kernel = kernels_.matmul;
        break;
      case Step::Kind::kSumRows:
        kernel = kernels_.sum_rows;
        break;
      case Step::Kind::kOuterProduct:
        kernel = kernels_.outer_product;
    }
    if (instruction.outer_loops.empty()) return kernel(loops, start, rows);
    ForEachIteration(instruction.outer_loops, start,
                     [&](const Pointers& at) { kernel(loops, at, rows); });
  }

  void UseTable(const Instruction& instruction, const Pointers& start, int64_t rows) {
    const auto use = instruction.kind == Step::Kind::kLookUp ? LookUp : AddToTable;
    ForEachIteration(instruction.outer_loops, start, [&](const Pointers& at) {
      if (!use(schedule_.tables[instruction.index], instruction.kernel_loops, at, rows))
        has_bad_index_ = true;
    });
  }

  void Add(const Flush& flush, const Pointers& start) {
    absl::Span<const Loop> loops = flush.loops;
    const auto take_last = [&] {
      const Loop last = loops.empty() ? Loop() : loops.back();
      loops.remove_suffix(loops.empty() ? 0 : 1);
      return last;
    };
    const Loop inner = take_last(), outer = take_last();
    const bool is_transposed = inner.strides[1] == 1 && outer.strides[0] == 1;
    if (is_transposed) turned_.resize(std::max<size_t>(turned_.size(), outer.count * inner.count));
    ForEachIteration(loops, start, [&](const Pointers& at) {
      if (is_transposed) {
        kernels_.transpose(at[1], outer.strides[1], turned_.data(), outer.count, outer.count,
                           inner.count);
        for (int64_t i = 0; i < inner.count; ++i)
          AddTo(at[0] + i * inner.strides[0], 1, &turned_[i * outer.count], 1, outer.count);
      } else {
        for (int64_t o = 0; o < outer.count; ++o)
          AddTo(at[0] + o * outer.strides[0], inner.strides[0], at[1] + o * outer.strides[1],
                inner.strides[1], inner.count);
      }
    });
  }

  const Schedule& schedule_;
  const Tensors& tensors_;
  const Kernels& kernels_;
  int parts_;
  int64_t bases_per_part_;
  std::vector<float*> bases_;

  std::atomic<bool> has_bad_index_ = false;
  std::vector<float> turned_;
  std::vector<Transfer> transfers_;
  std::vector<std::unique_ptr<float[]>> copies_;
};

}  // namespace

int CountParts(const Schedule& schedule, double rows, int threads) {
  const double worthwhile =
      std::min(std::ceil(rows / kRows), rows * schedule.flops_per_row / kMinFlopsPerPart);
  return static_cast<int>(std::max(1.0, std::min<double>(worthwhile, threads)));
}

void Executor::Run(const Schedule& schedule, const Tensors& tensors, int64_t rows) const {
  const int parts = CountParts(schedule, static_cast<double>(rows), pool.run ? pool.threads : 1);
  Execution execution(schedule, tensors, kernels, parts);
  if (parts == 1) {
    execution.RunPart(0, rows);
  } else {
    pool.run(parts, [&](int part) { execution.RunPart(part, rows); });
  }
  execution.Finish();
}

}  // namespace graphopt::tiles
