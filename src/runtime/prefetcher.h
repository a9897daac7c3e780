// Fetches the memory of the next tile into the cache, a little before each instruction of this one.
#pragma once

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <cstddef>
#include <span>

namespace graphopt::tiles {

class Prefetcher {
 public:
  explicit Prefetcher(size_t instructions) : instructions_(std::max<size_t>(instructions, 1)) {}

  void Add(std::span<const std::byte> bytes) {
    if (bytes.empty() || total_ + bytes.size() > kMaxBytes) return;
    ranges_.push_back(bytes);
    total_ += bytes.size();
    lines_at_once_ = total_ / kLine / instructions_ + 1;
  }

  void Advance() {
    if (ranges_.empty()) return;
    std::span<const std::byte>& range = ranges_.back();
    const size_t bytes = std::min(range.size(), lines_at_once_ * kLine);
    for (size_t at = 0; at < bytes; at += kLine) __builtin_prefetch(&range[at], 0, /*locality=*/2);
    range = range.subspan(bytes);
    if (range.empty()) ranges_.pop_back();
  }

 private:
  // More would push this tile out of the second cache.
  static constexpr size_t kLine = 64, kMaxBytes = 160 << 10;

  absl::InlinedVector<std::span<const std::byte>, 8> ranges_;
  size_t instructions_, total_ = 0, lines_at_once_ = 0;
};

}  // namespace graphopt::tiles
