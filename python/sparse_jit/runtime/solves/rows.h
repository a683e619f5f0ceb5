// A square matrix as the caller gives it, and what one pass over it can tell.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <vector>

namespace sparse_jit {

using Ints = std::vector<int32_t>;

// One square matrix in compressed rows, each of them sorted. Its positions need not start at zero.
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

// A real symmetric matrix counts as Hermitian. A Hermitian matrix may be positive definite if each
// of its principal submatrices of two rows is.
enum class Symmetry { kNone, kComplex, kHermitian, kMayBePositive };

// Finds the symmetry of a matrix. Even a stored zero needs its mirror image.
template <typename Scalar>
Symmetry SymmetryOf(const Rows& rows, const Scalar* values) {
  using Eigen::numext::abs2, Eigen::numext::conj, Eigen::numext::real;
  Ints mirrors(rows.size);  // each row's first entry that no entry above the diagonal has matched
  for (int32_t row = 0; row < rows.size; ++row) mirrors[row] = rows.Start(row);
  // `least` is what each diagonal must exceed for the matrix to be positive definite.
  std::vector<double> diagonal(rows.size), least(rows.size);
  bool is_symmetric = true, is_hermitian = true, may_be_positive = true;
  for (int32_t row = 0; row < rows.size; ++row) {
    for (int32_t e = mirrors[row], end = rows.Start(row + 1); e < end; ++e) {
      int32_t column = rows.columns[e], mirror = column == row ? e : mirrors[column]++;
      if (column < row || mirror >= rows.Start(column + 1) || rows.columns[mirror] != row)
        return Symmetry::kNone;
      is_symmetric &= values[mirror] == values[e], is_hermitian &= values[mirror] == conj(values[e]);
      if (column == row) diagonal[row] = real(values[e]);
      else least[column] = std::max(least[column], abs2(values[e]) / diagonal[row]);
    }
    if (!is_symmetric && !is_hermitian) return Symmetry::kNone;
    may_be_positive &= diagonal[row] > least[row];
  }
  return !is_hermitian ? Symmetry::kComplex : may_be_positive ? Symmetry::kMayBePositive : Symmetry::kHermitian;
}

// Returns the most vertices at one distance from a far corner of a symmetric pattern. They separate
// its graph, so their number hints at the cost of a factorisation, long before an order is found.
inline int32_t WidestLevel(const Rows& rows) {
  Ints sweeps(rows.size), queue;  // `sweeps` counts the sweeps that have reached each vertex.
  int32_t widest = 0;
  for (int32_t root = 0; root < rows.size; ++root)
    for (int32_t sweep = 0; sweep < 2 && sweeps[root] == sweep; ++sweep) {
      int32_t start = sweep ? queue.back() : root;
      queue.assign(1, start), ++sweeps[start];
      for (size_t first = 0, end; first < (end = queue.size()); first = end) {
        if (sweep) widest = std::max<int32_t>(widest, end - first);
        for (size_t n = first; n < end; ++n)
          for (int32_t e = rows.Start(queue[n]); e < rows.Start(queue[n] + 1); ++e)
            if (int32_t next = rows.columns[e]; sweeps[next] == sweep) ++sweeps[next], queue.push_back(next);
      }
    }
  return widest;
}

// Visits the entries of the Cholesky factor of a lower triangle, row by row, as a row and a column.
template <typename Visit>
void ForEachInFactor(const Rows& lower, Visit visit) {
  Ints parent(lower.size, -1), visitor(lower.size);
  for (int32_t row = 0; row < lower.size; ++row) {
    visitor[row] = row, visit(row, row);
    for (int32_t e = lower.Start(row); e < lower.Start(row + 1); ++e)
      for (int32_t n = lower.columns[e]; n < row && visitor[n] != row; n = parent[n]) {
        if (parent[n] < 0) parent[n] = row;
        visitor[n] = row, visit(row, n);
      }
  }
}

}  // namespace sparse_jit
