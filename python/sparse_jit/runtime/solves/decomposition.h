// The interface through which a library factors matrices. `eigen_factors.h` and `pardiso/`
// implement it.
#pragma once

#include <Eigen/SparseCore>
#include <utility>
#include <vector>

namespace sparse_jit {

template <typename Scalar>
struct Decomposition {
  using Sparse = Eigen::SparseMatrix<Scalar>;
  using Dense = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic>;
  using Vector = Eigen::Matrix<Scalar, Eigen::Dynamic, 1>;

  static constexpr double kEntryBytes = sizeof(Scalar) + sizeof(int32_t);

  virtual ~Decomposition() = default;

  // Solves with the matrix or its transpose, without refinement. Threads may call this at once.
  virtual Dense Substituted(const Dense& right, bool transposed) const = 0;

  double entries = 0;
  bool is_perturbed = false;  // Some pivots were too small, and were replaced.
};

// A decomposition whose factors can be read. They are L, with a diagonal of ones, and U, of the
// permuted matrix.
template <typename Scalar>
struct Triangles : Decomposition<Scalar> {
  using Entries = std::vector<std::pair<int32_t, Scalar>>;

  // These return where a row and a column of the matrix are after the permutation.
  virtual int32_t Row(int32_t row) const { return row; }
  virtual int32_t Column(int32_t column) const { return column; }

  // Lists the rows and numbers of one column, in no order: L below the diagonal, and U from the
  // diagonal up.
  virtual void ReadColumn(int32_t column, Entries& entries) const = 0;

  typename Decomposition<Scalar>::Vector pivots;
  // If set, U is the pivots times the adjoint of L, and need not be listed.
  bool is_hermitian = false;
};

}  // namespace sparse_jit
