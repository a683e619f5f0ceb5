// What a factorisation needs to know of a pattern: an order that keeps the fill-in low, and the
// size of that fill-in.
#pragma once

#include <map>
#include <memory>

#include "budget.h"
#include "orders.h"
#include "pardiso/handle.h"

namespace sparse_jit {

// The first three methods read only the lower triangle. Each of the last three is slower than the
// one before, and is stable for more matrices.
enum class Method {
  kGivenCholesky,  // in the caller's order
  kPardisoCholesky,
  kCholesky,
  kPardiso,
  kPardisoSaddle,  // in the order of `kSaddle`, which fills less than PARDISO's pairs of pivots
  kSaddle,    // for a symmetric matrix, with pivots from a diagonal that starts out with zeros
  kDiagonal,  // LU, with pivots from the diagonal where they are large enough
  kPartial,   // LU, with the largest pivots
  kBanded,    // as `kPartial`, in an order that keeps entries from growing
};

inline bool IsCholesky(Method method) { return method <= Method::kCholesky; }
inline bool IsPardiso(Method method) { return method != Method::kGivenCholesky && method != Method::kCholesky && method < Method::kSaddle; }
inline bool IsSaddle(Method method) { return method == Method::kSaddle || method == Method::kPardisoSaddle; }

class Analysis {
 public:
  const Method method;
  Ints row_place, column_place;
  Numbered reordered;
  Fill fill;  // exact for Cholesky, and otherwise an estimate or zero
  // If set, PARDISO would have far more fill-in, since it orders as for a symmetric pattern.
  bool is_nearly_triangular = false;

  // The search for an order tries harder if the factor would have more than `most` entries. For a
  // saddle point, `is_zero` tells whether each row's diagonal is zero.
  Analysis(const Rows& rows, Method method, double most, const std::vector<bool>& is_zero)
      : method(method), row_place(rows.size), positions_(rows.positions, rows.positions + rows.size + 1),
        columns_(rows.columns, rows.columns + rows.count()) {
    std::iota(row_place.begin(), row_place.end(), 0);
    column_place = row_place;
    Numbered core = Reordered();
    if (method == Method::kGivenCholesky) fill = CountFill(core, row_place, most);
    if (method == Method::kGivenCholesky || (IsPardiso(method) && !IsSaddle(method))) {
      reordered = core;
      is_nearly_triangular = method == Method::kPardiso && 2 * Singletons(core, false).count() > row_place.size();
      return;
    }
    if (IsSaddle(method)) {
      column_place = WithZerosDelayed(core, OrderBoth(core, most), is_zero);
      fill = CountFill(core, column_place, most);
    } else {
      double given = core.nonZeros();
      Singletons singletons(core, method <= Method::kDiagonal);
      column_place = singletons.Before(method <= Method::kDiagonal ? OrderBoth(core, most)
                                                                   : OrderColumns(core, most));
      fill.entries += given - core.nonZeros();
    }
    if (method <= Method::kDiagonal) row_place = column_place;
    reordered = Reordered();
  }

  // Returns a handle with PARDISO's own analysis. There is one for each kind of matrix.
  template <typename Scalar>
  std::shared_ptr<Pardiso> PardisoFor(const Eigen::SparseMatrix<Scalar>& matrix, Symmetry symmetry) const {
    std::lock_guard lock(mutex_);
    auto& handle = handles_[{sizeof(Scalar), symmetry}];
    return handle ? handle : handle = std::make_shared<Pardiso>(matrix, symmetry, IsSaddle(method));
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
  // Nested dissection takes ten times as long, so only an expensive factorisation repays it.
  static constexpr double kDissectedWork = 150;  // multiplications for each entry of the factor
  // A factorisation of this many multiplications repays starting a process.
  static constexpr double kLeastDissected = 1e8;

  Numbered Reordered() const {
    std::vector<Eigen::Triplet<int32_t>> entries;
    Rows{positions_.data(), columns_.data(), size()}.ForEach([&](int32_t row, int32_t column, int32_t e) {
      entries.emplace_back(row_place[row], column_place[column], e + 1);
      if (IsCholesky(method) && column != row)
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

  // The estimate of fill-in serves only to refuse a hopeless matrix at once, so it is the lower of
  // two estimates.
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

  Ints positions_, columns_;  // the pattern as it was given
  mutable std::mutex mutex_;
  mutable std::map<std::pair<size_t, Symmetry>, std::shared_ptr<Pardiso>> handles_;
};

}  // namespace sparse_jit
