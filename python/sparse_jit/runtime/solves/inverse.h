// Some elements of a matrix's inverse, from its factors, for the gradient of a log-determinant.
#pragma once

#include <algorithm>

#include "solver.h"

namespace sparse_jit {

// Takahashi's recurrence, as Erisman and Tinney have it for LU. From the factors as `Packed` has
// them, it gives the transpose of their inverse at the same entries, and needs no others.
template <typename Scalar>
std::vector<Scalar> InvertAtEntries(const Eigen::SparseMatrix<Scalar>& packed) {
  const int32_t size = packed.cols(), *starts = packed.outerIndexPtr(), *rows = packed.innerIndexPtr();
  const Scalar* factor = packed.valuePtr();
  Numbered places = packed.unaryExpr([](Scalar) { return 0; });
  std::iota(places.valuePtr(), places.valuePtr() + places.nonZeros(), 0);
  Numbered by_rows = places.transpose();
  std::vector<Scalar> inverse(packed.nonZeros()), lower(size), sums(size);
  for (int32_t k = size - 1; k >= 0; --k) {
    int32_t pivot = std::lower_bound(rows + starts[k], rows + starts[k + 1], k) - rows;
    for (int32_t e = pivot + 1; e < starts[k + 1]; ++e) lower[rows[e]] = factor[e], sums[rows[e]] = 0;
    Scalar diagonal = 1;
    for (Numbered::InnerIterator upper(by_rows, k); upper; ++upper) {
      if (upper.index() <= k) continue;
      Scalar total = 0, own = factor[upper.value()];
      for (int32_t e = upper.value() + 1; e < starts[upper.index() + 1]; ++e)
        total += inverse[e] * lower[rows[e]], sums[rows[e]] += own * inverse[e];
      inverse[upper.value()] = -total, diagonal += own * total;
    }
    inverse[pivot] = diagonal / factor[pivot];
    for (int32_t e = pivot + 1; e < starts[k + 1]; ++e)
      inverse[e] = -sums[rows[e]] / factor[pivot], lower[rows[e]] = 0;
  }
  return inverse;
}

// An element whose mirror image the matrix stores costs nothing more. Any other may cost a solve.
template <typename Scalar>
class Inverse {
 public:
  explicit Inverse(Solver<Scalar>& solver) : factors_(solver.AccurateFactors()), tolerance_(solver.tolerance) {
    if (factors_.HasFailed()) return;
    Budget().Require(kCopies * Factors<Scalar>::kEntryBytes * factors_.Entries());
    values_ = InvertAtEntries(packed_ = factors_.Packed());
  }

  Scalar At(int32_t row, int32_t column) {
    if (factors_.HasFailed()) return std::numeric_limits<double>::quiet_NaN();
    if (IsStored(column, row)) {
      const int32_t *rows = packed_.innerIndexPtr(), *at = packed_.outerIndexPtr() + factors_.Column(row);
      int64_t place = std::lower_bound(rows + at[0], rows + at[1], factors_.Row(column)) - rows;
      return values_[place] * factors_.ScaleOf(column, row);
    }
    if (std::exchange(solved_row_, row) != row)
      solved_ = factors_.Solve(Factors<Scalar>::Vector::Unit(factors_.size(), row), true, tolerance_).first;
    return solved_(column);
  }

 private:
  static constexpr double kCopies = 6;  // of the factors, that exist while they are packed

  bool IsStored(int32_t row, int32_t column) const {
    const Analysis& pattern = *factors_.analysis;
    return pattern.reordered.coeff(pattern.row_place[row], pattern.column_place[column]);
  }

  const Factors<Scalar>& factors_;
  double tolerance_;
  Eigen::SparseMatrix<Scalar> packed_;
  std::vector<Scalar> values_;
  typename Factors<Scalar>::Dense solved_;
  int32_t solved_row_ = -1;
};

}  // namespace sparse_jit
