// What a library must provide to factor matrices for us. `eigen_factors.h` and `pardiso/` do.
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

  // The solution with the matrix or its transpose, as it comes. Threads may ask at the same time.
  virtual Dense Substituted(const Dense& right, bool transposed) const = 0;

  double entries = 0;
  bool is_perturbed = false;  // some pivots were too small, and were replaced
};

// One whose factors can be read: L with a diagonal of ones, and U, of the permuted matrix.
template <typename Scalar>
struct Triangles : Decomposition<Scalar> {
  using Entries = std::vector<std::pair<int32_t, Scalar>>;

  // Where a row and a column of the matrix have gone.
  virtual int32_t Row(int32_t row) const { return row; }
  virtual int32_t Column(int32_t column) const { return column; }

  // The rows and numbers, in no order, of L below the diagonal and of U from there up.
  virtual void ReadColumn(int32_t column, Entries& entries) const = 0;

  typename Decomposition<Scalar>::Vector pivots;
  bool is_hermitian = false;  // U is the pivots times the adjoint of L, and need not be listed
};

}  // namespace sparse_jit
