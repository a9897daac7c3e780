#include "kernels/cpu/tiling.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

namespace graphopt::fp8 {
namespace {

constexpr int64_t kTileElements = kBlock * kMaxTileColumns;
constexpr int64_t kLine = 64;

bool IsDense(const Layout& layout) {
  return (layout.column_stride == 1 || layout.columns == 1) &&
         (layout.row_stride == layout.columns || layout.rows == 1);
}

// Where the ends of rows mean nothing, short rows make one long one.
Cast Flattened(Cast cast) {
  const bool has_whole_blocks = cast.recipe.scaling == Scaling::kRowBlocks &&
                                !cast.recipe.swizzled && cast.layout.columns % kBlock == 0;
  if (IsDense(cast.layout) && (has_whole_blocks || cast.recipe.scaling == Scaling::kTensor))
    cast.layout = {cast.layout.dtype, 1, cast.layout.rows * cast.layout.columns};
  return cast;
}

// The tiles of a matrix, in row-major order.
class Grid {
 public:
  explicit Grid(std::span<const Cast> casts) : layout_(casts.front().layout) {
    const auto scales_by = [&](Scaling scaling) {
      return std::ranges::any_of(casts, [&](const Cast& c) { return c.recipe.scaling == scaling; });
    };
    // The rows of a transposed matrix share cache lines, so a tile takes several.
    const bool is_transposed = layout_.column_stride > layout_.row_stride && layout_.rows > 1;
    const bool is_tall = is_transposed || scales_by(Scaling::kColumnBlocks);
    width_ = layout_.columns;
    if (!scales_by(Scaling::kRow))
      width_ = std::min(width_, is_tall ? kMaxTileColumns : kTileElements);
    height_ = scales_by(Scaling::kColumnBlocks)
                  ? kBlock
                  : std::max<int64_t>(is_tall ? 8 : 1, kTileElements / std::max(width_, kStep));
    across_ = CeilDiv(layout_.columns, width_);
  }

  int64_t size() const { return across_ * CeilDiv(layout_.rows, height_); }
  int64_t elements() const { return layout_.rows * layout_.columns; }
  Region operator[](int64_t index) const {
    return Region{index / across_ * height_, index % across_ * width_, height_, width_}.Within(
        layout_);
  }

 private:
  Layout layout_;
  int64_t height_, width_, across_;
};

struct View {
  char* data;
  int64_t row_stride, column_stride;  // In bytes.
};

template <int kBytes>
void CopyElements(const View& from, const View& to, int64_t rows, int64_t columns) {
  constexpr int64_t kStrip = 16;  // The lines that a transposed side keeps in the cache.
  for (int64_t first = 0; first < columns; first += kStrip) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < std::min(first + kStrip, columns); ++column) {
        memcpy(to.data + row * to.row_stride + column * to.column_stride,
               from.data + row * from.row_stride + column * from.column_stride, kBytes);
      }
    }
  }
}

void Copy(const View& from, const View& to, int64_t rows, int64_t columns, int bytes) {
  if (from.column_stride != bytes || to.column_stride != bytes)
    return (bytes == 2 ? CopyElements<2> : CopyElements<4>)(from, to, rows, columns);
  for (int64_t row = 0; row < rows; ++row)
    memcpy(to.data + row * to.row_stride, from.data + row * from.row_stride, columns * bytes);
}

// One thread's way between regions and tiles. Zeros pad the rows, and change no maximum.
class Stage {
 public:
  explicit Stage(const Executor& executor) : executor_(executor) {}

  Extent Measure(const Cast& cast, const Region& region) {
    Place(cast, region);
    Read(wide_);
    return executor_.kernels->measure(tile_);
  }

  void Quantize(std::span<const Cast> casts, const Region& region, const Region& next,
                bool is_finite) {
    for (const Cast& cast : casts) {
      Place(cast, region);
      if (&cast == &casts.front()) Read(wide_);
      tile_.streams = MayStream(cast, codes_);
      tile_.is_finite = is_finite;
      if (!wide_.is_staged) {
        tile_.ahead =
            (cast.WideIndex(next.row, next.column) - cast.WideIndex(region.row, region.column)) *
            wide_.bytes;
      }
      executor_.kernels->quantize(tile_);
      Write(codes_);
      ForEachScaleRun(cast, [](uint8_t* own, uint8_t* staged, auto n) { memcpy(own, staged, n); });
    }
  }

  void Dequantize(const Cast& cast, const Region& region) {
    Place(cast, region);
    Read(codes_);
    ForEachScaleRun(cast, [](uint8_t* own, uint8_t* staged, auto n) { memcpy(staged, own, n); });
    tile_.streams = MayStream(cast, wide_);
    executor_.kernels->dequantize(tile_);
    Write(wide_);
  }

 private:
  // The wide elements, or the codes.
  struct Side {
    View own, used;
    int bytes;
    bool is_staged;
    std::vector<char> buffer;
  };

  void Place(Side& side, const View& own, int bytes) const {
    side.own = side.used = own;
    side.bytes = bytes;
    side.is_staged = own.column_stride != bytes || region_.columns != tile_.columns;
    if (!side.is_staged) return;
    side.buffer.resize(tile_.rows * tile_.columns * bytes);
    side.used = {side.buffer.data(), tile_.columns * bytes, bytes};
  }

  void Place(const Cast& cast, const Region& region) {
    const auto& [row, column, rows, columns] = region_ = region;
    const int bytes = BytesOf(cast.layout.dtype);
    tile_ = {cast.recipe, cast.layout.dtype, rows, CeilDiv(columns, kStep) * kStep};
    Place(wide_,
          {static_cast<char*>(cast.wide) + cast.WideIndex(row, column) * bytes,
           cast.layout.row_stride * bytes, cast.layout.column_stride * bytes},
          bytes);
    Place(
        codes_,
        {reinterpret_cast<char*>(cast.codes) + cast.CodeIndex(row, column), cast.layout.columns, 1},
        1);
    tile_.wide = wide_.used.data;
    tile_.wide_stride = wide_.used.row_stride / bytes;
    tile_.codes = reinterpret_cast<uint8_t*>(codes_.used.data);
    tile_.code_stride = codes_.used.row_stride;
    if (cast.recipe.has_blocks()) {
      const bool by_rows = cast.recipe.scaling == Scaling::kRowBlocks;
      scales_.resize(by_rows ? rows * tile_.columns / kBlock : tile_.columns);
      tile_.scales = scales_.data();
    } else {
      tile_.scales = cast.scale_bytes() + sizeof(float) * cast.ScaleIndex(row, column);
    }
  }

  void Read(const Side& side) const {
    if (!side.is_staged) return;
    Copy(side.own, side.used, region_.rows, region_.columns, side.bytes);
    const int64_t filled = region_.columns * side.bytes, stride = side.used.row_stride;
    for (int64_t row = 0; row < region_.rows; ++row)
      memset(side.used.data + row * stride + filled, 0, stride - filled);
  }

  void Write(const Side& side) const {
    if (side.is_staged) Copy(side.used, side.own, region_.rows, region_.columns, side.bytes);
  }

  bool MayStream(const Cast& cast, const Side& side) const {
    return !side.is_staged &&
           cast.layout.rows * cast.layout.columns * side.bytes >= executor_.min_streamed_bytes &&
           reinterpret_cast<uintptr_t>(side.own.data) % kLine == 0 &&
           (region_.rows == 1 || side.own.row_stride % kLine == 0);
  }

  // Visits the runs of block scales that are neighbours both in the cast and in the tile.
  template <class Visit>
  void ForEachScaleRun(const Cast cast, const Visit& visit) {
    if (!cast.recipe.has_blocks()) return;
    const auto [row, column, rows, columns] = region_;
    const bool by_rows = cast.recipe.scaling == Scaling::kRowBlocks;
    const int64_t count = by_rows ? CeilDiv(columns, kBlock) : columns;
    for (int64_t line = 0; line < (by_rows ? rows : 1); ++line) {
      uint8_t* staged = scales_.data() + line * tile_.columns / kBlock;
      uint8_t* own = cast.scale_bytes() + cast.ScaleIndex(row + line, column);
      if (!cast.recipe.swizzled) {
        visit(own, staged, count);
      } else if (by_rows) {  // A tile starts at a multiple of four blocks.
        for (int64_t i = 0; i < count; i += 4, own += 512)
          i + 4 <= count ? visit(own, staged + i, 4) : visit(own, staged + i, count - i);
      } else {  // The scales of 32 columns are 16 bytes apart.
        for (int64_t first = 0; first < count; first += 32) {
          own = cast.scale_bytes() + cast.ScaleIndex(row, column + first);
          for (int64_t i = first; i < std::min(first + 32, count); ++i, own += 16)
            visit(own, staged + i, 1);
        }
      }
    }
  }

  const Executor& executor_;
  Region region_;
  Tile tile_;
  Side wide_, codes_;
  std::vector<uint8_t> scales_;
};

// Threads claim runs of tiles, so one that starts late or is held up delays no other.
template <class Visit>
void ForEachTile(const Executor& executor, const Grid& grid, const Visit& visit) {
  const int threads = static_cast<int>(std::clamp<int64_t>(
      grid.elements() / executor.min_elements_per_thread, 1, executor.pool.threads));
  const int64_t count = grid.size(), run = CeilDiv(count, 8 * int64_t{threads});
  std::atomic<int64_t> unclaimed = 0;
  const auto work = [&] {
    Stage stage(executor);
    for (int64_t first; (first = unclaimed.fetch_add(run)) < count;) {
      for (int64_t i = first; i < std::min(first + run, count); ++i) visit(stage, i);
    }
    FinishStreams();
  };
  if (threads == 1) return work();
  std::vector<std::exception_ptr> failures(threads);
  executor.pool.run(threads, [&](int part) {
    try {
      work();
    } catch (...) {  // There was no memory for a buffer.
      failures[part] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

bool IsEmpty(const Layout& layout) { return layout.rows == 0 || layout.columns == 0; }

}  // namespace

void Executor::Quantize(std::span<const Cast> casts) const {
  if (kernels == nullptr || IsEmpty(casts.front().layout)) {
    for (const Cast& cast : casts) reference::Quantize(cast);
    return;
  }
  for (const Cast& cast : casts) {
    if (cast.pads_scales()) memset(cast.scales, 0, ScaleBytes(cast.layout, cast.recipe));
  }
  const Cast flat = Flattened(casts.front());
  if (casts.size() == 1) casts = {&flat, 1};
  const Grid grid(casts);
  std::vector<Extent> extents(flat.recipe.scaling == Scaling::kTensor ? grid.size() : 0);
  if (!extents.empty()) {
    // Backward, so that the second read starts with what is still in the cache.
    ForEachTile(*this, grid, [&](Stage& stage, int64_t turn) {
      const int64_t i = grid.size() - 1 - turn;
      extents[i] = stage.Measure(flat, grid[i]);
    });
    const float largest = std::ranges::max(extents, {}, &Extent::largest).largest;
    StoreWide(Wide::kFloat32, flat.scales, 0, FloatScale(flat.recipe, largest));
  }
  ForEachTile(*this, grid, [&](Stage& stage, int64_t i) {
    stage.Quantize(casts, grid[i], grid[std::min(i + 1, grid.size() - 1)],
                   !extents.empty() && extents[i].is_finite);
  });
}

void Executor::Dequantize(const Cast& cast) const {
  if (kernels == nullptr || IsEmpty(cast.layout)) return reference::Dequantize(cast);
  const Cast flat = Flattened(cast);
  const Grid grid({&flat, 1});
  ForEachTile(*this, grid, [&](Stage& stage, int64_t i) { stage.Dequantize(flat, grid[i]); });
}

}  // namespace graphopt::fp8
