// What a factorisation needs to know of a pattern: an order that keeps the fill low, and its size.
#pragma once

#include "budget.h"
#include "orders.h"

namespace sparse_jit {

// Each kind of LU is slower than the one before, and is stable for more matrices.
enum class Method {
  kCholesky,  // of the lower triangle
  kDiagonal,  // LU, with pivots from the diagonal where they are large enough
  kPartial,   // LU, with the largest pivots
  kBanded,    // the same, in an order that keeps entries from growing
};

// One square in compressed rows. Its positions need not start at zero.
struct Rows {
  const int32_t *positions, *columns;
  int32_t size;

  int32_t count() const { return Start(size); }
  int32_t Start(int32_t row) const { return positions[row] - positions[0]; }

  // `visit` gets the row, the column and the number of each entry.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (int32_t row = 0; row < size; ++row)
      for (int32_t e = Start(row); e < Start(row + 1); ++e) visit(row, columns[e], e);
  }
};

class Analysis {
 public:
  const Method method;
  Ints row_place, column_place;
  Numbered reordered;
  Fill fill;  // exact for Cholesky, and otherwise an estimate, or nothing

  // An order is looked for harder if it would have more than `most` entries.
  Analysis(const Rows& rows, Method method, double most)
      : method(method), row_place(rows.size), positions_(rows.positions, rows.positions + rows.size + 1),
        columns_(rows.columns, rows.columns + rows.count()) {
    std::iota(row_place.begin(), row_place.end(), 0);
    column_place = row_place;
    Numbered core = Reordered();
    double given = core.nonZeros();
    Singletons singletons(core, method <= Method::kDiagonal);
    column_place = singletons.Before(method <= Method::kDiagonal ? OrderBoth(core, most)
                                                                 : OrderColumns(core, most));
    if (method <= Method::kDiagonal) row_place = column_place;
    fill.entries += given - core.nonZeros();
    reordered = Reordered();
  }

  int32_t size() const { return row_place.size(); }

  bool IsOf(const Rows& rows) const {
    auto is_same_start = [&](int32_t one, int32_t other) {
      return one - rows.positions[0] == other - positions_[0];
    };
    return std::equal(rows.columns, rows.columns + rows.count(), columns_.begin(), columns_.end()) &&
           std::equal(rows.positions, rows.positions + rows.size + 1, positions_.begin(),
                      positions_.end(), is_same_start);
  }

 private:
  // Dissecting takes ten times as long, which only so costly a factorisation repays.
  static constexpr double kDissectedWork = 150;  // multiplications for each entry of the factor
  static constexpr double kLeastDissected = 1e8;  // multiplications, which repay starting a process

  Numbered Reordered() const {
    std::vector<Eigen::Triplet<int32_t>> entries;
    Rows{positions_.data(), columns_.data(), size()}.ForEach([&](int32_t row, int32_t column, int32_t e) {
      entries.emplace_back(row_place[row], column_place[column], e + 1);
      if (method == Method::kCholesky && column != row)
        entries.emplace_back(row_place[column], column_place[row], -e - 1);
    });
    Numbered matrix(size(), size());
    matrix.setFromTriplets(entries.begin(), entries.end(), [](int32_t one, int32_t) { return one; });
    return matrix;
  }

  Ints OrderBoth(const Numbered& matrix, double most) {
    Numbered symmetric = Symmetric(matrix);
    Ints place = ByMinimumDegree(symmetric);
    fill = CountFill(symmetric, place, most);
    double least = std::max(kDissectedWork * fill.entries, kLeastDissected);
    if (fill.multiplications <= least && fill.entries <= most) return place;
    Ints dissected = ByNestedDissection(symmetric);
    Fill other = CountFill(symmetric, dissected, most);
    if (other.entries >= fill.entries) return place;
    fill = other;
    return dissected;
  }

  // The estimate serves only to refuse a hopeless matrix at once, so it is the lower of two.
  Ints OrderColumns(const Numbered& matrix, double most) {
    Ints place = method == Method::kBanded ? ByDistance(matrix) : ByColumnDegree(matrix);
    if (double(size()) * size() <= most) return place;
    if (method == Method::kPartial) {
      Numbered symmetric = Symmetric(matrix);
      fill = CountFill(symmetric, ByMinimumDegree(symmetric), most);
      if (fill.entries <= most) return place;
    }
    fill = BoundFill(matrix, place, most);
    return place;
  }

  Ints positions_, columns_;  // as they were given
};

}  // namespace sparse_jit
