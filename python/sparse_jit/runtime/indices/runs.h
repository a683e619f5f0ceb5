// Covering a matrix with runs: stretches of a fixed length, along a row or down a diagonal, that
// meet neighbouring elements of a vector. The entries must be in range, sorted and distinct.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace sparse_jit {

inline constexpr int64_t kRunLength = 8;

// The number of runs that each covering needs. A run along a row begins at an entry. A diagonal run
// crosses a strip of `kRunLength` rows.
struct RunCounts {
  int64_t along_rows = 0, in_strips_of_rows = 0, along_columns = 0, in_strips_of_columns = 0;

  int64_t Least() const {
    return std::min({along_rows, in_strips_of_rows, along_columns, in_strips_of_columns});
  }
};

class RunCounter {
 public:
  RunCounter(int64_t height, int64_t width)
      : height_(height), column_starts_(width, kLongAgo), last_rows_(height + width, kLongAgo) {}

  // Counts one entry. Returns false once it is clear that runs would be mostly empty.
  bool Add(int64_t row, int64_t column) {
    if (row != row_ || column >= start_ + kRunLength) ++counts.along_rows, start_ = column;
    row_ = row;
    int32_t &top = column_starts_[column], &last = last_rows_[height_ + column - row];
    if (row >= top + kRunLength) ++counts.along_columns, top = row;
    counts.in_strips_of_rows += row - last > row % kRunLength || last < 0;
    counts.in_strips_of_columns += row - last > column % kRunLength || last < 0;
    last = row;
    return ++entries_ % kEntriesToJudge || 2 * entries_ > 5 * counts.Least();
  }

  RunCounts counts;

 private:
  static constexpr int32_t kLongAgo = -kRunLength;
  static constexpr int64_t kEntriesToJudge = 1 << 16;

  int64_t height_, entries_ = 0, row_ = -1, start_ = 0;
  std::vector<int32_t> column_starts_, last_rows_;  // `last_rows_` is indexed by diagonal.
};

// The runs as a CSR matrix, with a row for each row or strip.
struct Runs {
  int64_t capacity;
  int32_t* positions;
  int32_t* columns;  // the column of a run's first place along a row, or last down a diagonal
  int32_t* order;    // for each place of each run, the entry or -1
};

// Returns false if the runs do not fit in `out.capacity`.
inline bool FindRuns(const int32_t* positions, const int32_t* columns, int64_t height,
                     int64_t width, bool diagonal, Runs out) {
  int64_t rows_at_once = diagonal ? kRunLength : 1, count = out.positions[0] = 0;
  std::fill_n(out.columns, out.capacity, 0);
  std::fill_n(out.order, out.capacity * kRunLength, -1);
  std::vector<int32_t> run_at(diagonal ? width + kRunLength : 0, -1);
  for (int64_t row = 0; row < height; ++row) {
    int64_t first = out.positions[row / rows_at_once];
    for (int64_t e = positions[row]; e < positions[row + 1]; ++e) {
      int64_t place = row % rows_at_once, column = columns[e], run = count - 1;
      if (diagonal) run = run_at[column += kRunLength - 1 - place];
      if (run < first || uint64_t(column - out.columns[run]) >= kRunLength) {
        if (count == out.capacity) return false;
        out.columns[run = count++] = column;
        if (diagonal) run_at[column] = run;
      }
      out.order[run * kRunLength + place + column - out.columns[run]] = e;
    }
    out.positions[row / rows_at_once + 1] = count;
  }
  return true;
}

}  // namespace sparse_jit
