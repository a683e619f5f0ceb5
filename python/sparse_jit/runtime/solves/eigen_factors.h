// Eigen's factorisations, of a matrix that has been reordered already.
#pragma once

#include <Eigen/SparseCholesky>
#include <memory>

#include "analysis.h"
#include "decomposition.h"

namespace sparse_jit {

// An LDL factorisation without pivoting, and without supernodes.
template <typename Scalar>
class EigenLdl : public Triangles<Scalar> {
  using Base = Triangles<Scalar>;
  using typename Base::Dense, typename Base::Entries, typename Base::Sparse;

 public:
  // Returns null after a pivot of zero.
  static std::unique_ptr<Base> Of(const Sparse& matrix, const Fill& fill) {
    Budget().Take(Base::kEntryBytes * (fill.entries + 4.0 * matrix.rows()));
    auto made = std::make_unique<EigenLdl>();
    if (!made->ldl_.Factor(matrix)) return nullptr;
    made->pivots = made->ldl_.vectorD(), made->entries = fill.entries, made->is_hermitian = true;
    return made;
  }

  Dense Substituted(const Dense& right, bool transposed) const override {
    if (!transposed || !Eigen::NumTraits<Scalar>::IsComplex) return ldl_.solve(right);
    return Substituted(right.conjugate(), false).conjugate();
  }

  void ReadColumn(int32_t column, Entries& entries) const override {
    entries.assign(1, {column, this->pivots[column]});
    for (typename Sparse::InnerIterator it(ldl_.matrixL().nestedExpression(), column); it; ++it)
      entries.emplace_back(it.row(), it.value());
  }

 private:
  struct : Eigen::SimplicialLDLT<Sparse, Eigen::Upper> {
    // `compute` would copy the matrix three times, to put it in the order that it already has.
    bool Factor(const Sparse& matrix) {
      this->analyzePattern_preordered(matrix, true);
      this->template factorize_preordered<true>(matrix);
      return this->info() == Eigen::Success;
    }
  } ldl_;
};

// Eigen reorders by the elimination tree only if it is given an order to begin with.
struct KeepOrder {
  template <typename Matrix, typename Order>
  void operator()(const Matrix& matrix, Order& order) { order.setIdentity(matrix.cols()); }
};

template <typename Sparse>
struct TunedLu : Eigen::SparseLU<Sparse, KeepOrder> {
  // Wider panels and supernodes than Eigen's own give the BLAS larger blocks: 15% on a 3-D mesh.
  // `fill_ratio` sizes the LU's first arrays, in entries for each entry of the matrix.
  TunedLu(bool is_wide, double fill_ratio) {
    if (is_wide) this->m_perfv.panel_size = 32, this->m_perfv.maxsuper = 256;
    this->m_perfv.fillfactor = 2 + fill_ratio;
  }

  // Returns the bytes that the LU allocates besides the factors: its panels, some vectors, and a
  // copy of the matrix.
  double WorkBytes(const Sparse& matrix) const {
    constexpr double kScalar = sizeof(typename Sparse::Scalar), kIndex = 4, kVectors = 24;
    double per_row = 2 * (kScalar + kIndex) * this->m_perfv.panel_size + kVectors * kIndex;
    return per_row * matrix.rows() + (kScalar + kIndex) * matrix.nonZeros();
  }
};

template <typename Scalar>
class EigenLu : public Triangles<Scalar> {
  using Base = Triangles<Scalar>;
  using typename Base::Dense, typename Base::Entries, typename Base::Sparse;
  using Lu = TunedLu<Sparse>;

 public:
  EigenLu(const Sparse& matrix, const Fill& fill) : lu_(fill.HasMuchWork(), fill.entries / matrix.nonZeros()) {}

  // Returns null after a pivot of zero. The diagonal is the pivot unless it is under `threshold`
  // times the largest candidate.
  static std::unique_ptr<Base> Of(const Sparse& matrix, const Fill& fill, double threshold, bool is_hermitian) {
    // With so few entries a row is empty, and Eigen would give its arrays no room.
    if (matrix.nonZeros() < matrix.rows()) return nullptr;
    auto made = std::make_unique<EigenLu>(matrix, fill);
    Lu& lu = made->lu_;
    Budget budget;
    budget.Take(lu.WorkBytes(matrix));
    lu.setPivotThreshold(threshold);
    lu.compute(matrix);
    if (lu.info() != Eigen::Success) return nullptr;
    made->pivots.resize(matrix.rows());
    for (int32_t j = 0; j < matrix.rows(); ++j)
      for (typename Lu::SCMatrix::InnerIterator it(lu.matrixU().m_mapL, j); it; ++it)
        if (it.row() == j) {
          made->pivots[j] = it.value();
          break;
        }
    made->entries = lu.nnzL() + lu.nnzU();
    made->is_hermitian = is_hermitian && lu.rowsPermutation().indices() == lu.colsPermutation().indices();
    return made;
  }

  Dense Substituted(const Dense& right, bool transposed) const override {
    return transposed ? Dense(lu_.transpose().solve(right)) : Dense(lu_.solve(right));
  }

  int32_t Row(int32_t row) const override { return lu_.rowsPermutation().indices()[row]; }
  int32_t Column(int32_t column) const override { return lu_.colsPermutation().indices()[column]; }

  void ReadColumn(int32_t column, Entries& entries) const override {
    entries.clear();
    Append(lu_.matrixU().m_mapL, column, entries);
    if (!this->is_hermitian) Append(lu_.matrixU().m_mapU, column, entries);
  }

 private:
  template <typename Matrix>
  static void Append(const Matrix& part, int32_t column, Entries& entries) {
    for (typename Matrix::InnerIterator it(part, column); it; ++it) entries.emplace_back(it.index(), it.value());
  }

  mutable Lu lu_;  // Eigen's `transpose` is not const, though it changes nothing.
};

}  // namespace sparse_jit
