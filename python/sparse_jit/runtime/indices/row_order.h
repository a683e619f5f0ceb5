// Ordering a matrix's rows so that rows that share columns come close together.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace sparse_jit {

class RowOrderer {
 public:
  RowOrderer(const int32_t* positions, const int32_t* columns, int64_t height, int64_t width)
      : positions_(positions), columns_(columns), height_(height), width_(width) {}

  // Keeps the given order unless it misses a cache of `cached` dense rows far more often, since
  // storing a row out of order costs more than a miss does.
  void Run(int64_t cached, int32_t* order) const {
    std::iota(order, order + height_, 0);
    int64_t worthwhile = Misses(order, cached) - height_ * 5 / 4;
    if (worthwhile <= 0) return;
    Walk(order);
    if (Misses(order, cached) > worthwhile) std::iota(order, order + height_, 0);
  }

 private:
  // Counts the misses in a cache that evicts its oldest row first.
  int64_t Misses(const int32_t* order, int64_t cached) const {
    std::vector<int64_t> stays_until(width_, 0);
    int64_t misses = 0;
    for (int64_t n = 0; n < height_; ++n) {
      for (int32_t at = positions_[order[n]]; at < positions_[order[n] + 1]; ++at)
        if (stays_until[columns_[at]] <= misses) stays_until[columns_[at]] = ++misses + cached;
    }
    return misses;
  }

  // Orders the rows depth first: all the rows of the column that was met last come next.
  void Walk(int32_t* order) const {
    std::vector<int32_t> starts(width_ + 2, 0), rows(positions_[height_]), waiting;
    for (int32_t at = positions_[0]; at < positions_[height_]; ++at) ++starts[columns_[at] + 2LL];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int32_t row = 0; row < height_; ++row) {
      for (int32_t at = positions_[row]; at < positions_[row + 1]; ++at)
        rows[starts[columns_[at] + 1]++] = row;
    }
    std::vector<bool> is_taken(height_), is_met(width_);
    auto take = [&](int32_t row) {
      if (is_taken[row]) return;
      is_taken[*order++ = row] = true;
      for (int32_t at = positions_[row]; at < positions_[row + 1]; ++at) {
        if (!is_met[columns_[at]]) waiting.push_back(columns_[at]);
        is_met[columns_[at]] = true;
      }
    };
    for (int32_t row = 0; row < height_; ++row) {
      for (take(row); !waiting.empty();) {
        int32_t column = waiting.back();
        waiting.pop_back();
        for (int32_t at = starts[column]; at < starts[column + 1]; ++at) take(rows[at]);
      }
    }
  }

  const int32_t *positions_, *columns_;
  int64_t height_, width_;
};

}  // namespace sparse_jit
