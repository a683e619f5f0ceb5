// The factors of one matrix, from Eigen, and what can be asked of them.
#pragma once

#include <Eigen/SparseCholesky>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <random>

#include "residual.h"
#include "scaling.h"

namespace sparse_jit {

constexpr double kDiagonalThreshold = 0.01;  // of the largest candidate for a pivot

// Eigen reorders by the elimination tree only if it is given an order to begin with.
struct KeepOrder {
  template <typename Matrix, typename Order>
  void operator()(const Matrix& matrix, Order& order) { order.setIdentity(matrix.cols()); }
};

template <typename Sparse>
struct TunedLu : Eigen::SparseLU<Sparse, KeepOrder> {
  // Wider panels and supernodes than Eigen's own give the BLAS larger blocks: 15% on a 3-D mesh.
  // `fill_ratio` sizes its first arrays, in entries for each of the matrix's.
  TunedLu(bool is_wide, double fill_ratio) {
    if (is_wide) this->m_perfv.panel_size = 32, this->m_perfv.maxsuper = 256;
    this->m_perfv.fillfactor = 2 + fill_ratio;
  }

  // What it allocates besides the factors: its panels, some vectors, and a copy of the matrix.
  double WorkBytes(const Sparse& matrix) const {
    constexpr double kScalar = sizeof(typename Sparse::Scalar), kIndex = 4, kVectors = 24;
    double per_row = 2 * (kScalar + kIndex) * this->m_perfv.panel_size + kVectors * kIndex;
    return per_row * matrix.rows() + (kScalar + kIndex) * matrix.nonZeros();
  }
};

template <typename Scalar>
class Factors {
 public:
  using Sparse = Eigen::SparseMatrix<Scalar>;
  using Dense = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic>;
  using Vector = Eigen::Matrix<Scalar, Eigen::Dynamic, 1>;

  static constexpr double kEntryBytes = sizeof(Scalar) + sizeof(int32_t);

  const std::shared_ptr<const Analysis> analysis;
  const Vector values;  // as they were given
  mutable std::atomic<Method> last_tried;  // for this matrix; no later method gave better factors

  Factors(std::shared_ptr<const Analysis> pattern, Vector given, const Scales& scales)
      : analysis(std::move(pattern)), values(std::move(given)), last_tried(analysis->method),
        scales_(size()) {
    Budget budget;
    budget.Take(3 * kEntryBytes * analysis->reordered.nonZeros());
    matrix_ = analysis->reordered.unaryExpr([&](int32_t n) {
      return n > 0 ? values[n - 1] : Eigen::numext::conj(values[-n - 1]);
    });
    if (values.hasNaN()) return;
    is_cholesky_ = analysis->method == Method::kCholesky || MayBePositive();
    if (is_cholesky_ && Factor()) return;
    if (analysis->method == Method::kCholesky) return;
    is_cholesky_ = false;
    Scale(scales);
    Factor();
  }

  int32_t size() const { return analysis->size(); }

  // After a pivot that is exactly zero, or not positive under Cholesky; or if an entry is NaN.
  bool HasFailed() const { return !lu_ && !ldl_; }

  // The sign of the determinant, and the logarithm of its absolute value.
  std::pair<Scalar, double> LogDeterminant() const {
    if (values.hasNaN()) return {kNan, kNan};
    if (HasFailed()) return {0, -INFINITY};
    Eigen::PermutationMatrix<Eigen::Dynamic> swaps(size());
    for (int32_t n = 0; n < size(); ++n) swaps.indices()[Row(n)] = Column(n);
    Scalar sign = pivots_.cwiseSign().prod() * double(swaps.determinant());
    auto exponent = [](double scale) { return std::logb(scale); };
    double exponents = (scales_.rows.unaryExpr(exponent) + scales_.columns.unaryExpr(exponent)).sum();
    return {sign / std::abs(sign), pivots_.array().abs().log().sum() - exponents * std::log(2.0)};
  }

  // With the matrix or its transpose. It is refined until its backward error is within `tolerance`,
  // or stops falling. That error, by rows, is returned too.
  std::pair<Dense, double> Solve(const Dense& right, bool transposed, double tolerance) const {
    if (HasFailed()) return {Dense::Constant(size(), right.cols(), kNan), INFINITY};
    if (transposed && is_cholesky_) {
      auto [x, error] = Solve(right.conjugate(), false, tolerance);
      return {x.conjugate(), error};
    }
    const Ints &rows = analysis->row_place, &columns = analysis->column_place;
    Dense b(size(), right.cols());
    b(transposed ? columns : rows, Eigen::all) = right;
    if (!is_cholesky_) b.array().colwise() *= transposed ? scales_.columns : scales_.rows;
    Dense x = Substituted(b, transposed);
    double error = Refine(x, b, transposed, tolerance);
    if (!is_cholesky_) x.array().colwise() *= transposed ? scales_.rows : scales_.columns;
    return {x(transposed ? rows : columns, Eigen::all), error};
  }

  // How far the product of the factors is from the matrix. A solve that is not refined shows that.
  double Error() const {
    if (HasFailed() || is_cholesky_) return HasFailed() ? INFINITY : 0;
    std::minstd_rand random;
    auto draw = [&] { return Scalar(2.0 * random() / random.max() - 1); };
    Dense b = matrix_ * Vector(Vector::NullaryExpr(size(), draw)), rest;
    return ResidualsOf(false).Measure(b, Substituted(b, false), rest).by_rows;
  }

  double Entries() const {
    return 2 * matrix_.nonZeros() + (lu_ ? lu_->nnzL() + lu_->nnzU() : ldl_ ? analysis->fill.entries : 0);
  }

  // L below the diagonal, whose own diagonal is one, and U from there on.
  Sparse Packed() const {
    std::vector<Eigen::Triplet<Scalar>> entries;
    for (int32_t j = 0; j < size(); ++j) {
      if (lu_) {
        Append(entries, lu_->matrixU().m_mapL, j);
        Append(entries, lu_->matrixU().m_mapU, j);
        continue;
      }
      entries.emplace_back(j, j, pivots_[j]);
      for (typename Sparse::InnerIterator it(ldl_->matrixL().nestedExpression(), j); it; ++it) {
        entries.emplace_back(it.row(), j, it.value());
        entries.emplace_back(j, it.row(), pivots_[j] * Eigen::numext::conj(it.value()));
      }
    }
    Sparse packed(size(), size());
    packed.setFromTriplets(entries.begin(), entries.end());
    return packed;
  }

  // Where a row and a column of the matrix are in `Packed`, and what their entry was multiplied by.
  int32_t Row(int32_t row) const {
    return lu_ ? lu_->rowsPermutation().indices()[analysis->row_place[row]] : analysis->row_place[row];
  }
  int32_t Column(int32_t column) const {
    int32_t place = analysis->column_place[column];
    return lu_ ? lu_->colsPermutation().indices()[place] : place;
  }
  double ScaleOf(int32_t row, int32_t column) const {
    return scales_.rows[analysis->row_place[row]] * scales_.columns[analysis->column_place[column]];
  }

 private:
  using Lu = TunedLu<Sparse>;
  using Ldl = Eigen::SimplicialLDLT<Sparse, Eigen::Upper, Eigen::NaturalOrdering<int32_t>>;

  static constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  // Multiplications for each entry of the factor. Beyond so many, LU is quicker than Cholesky in
  // spite of twice the work, since Eigen has supernodes for it alone.
  static constexpr double kSupernodalWork = 64;
  static constexpr int kMostRefinements = 6;
  static constexpr double kEntrySlack = 64;  // good factors leave so much more error by entries

  bool HasMuchWork() const {
    return analysis->fill.multiplications >= kSupernodalWork * std::max(analysis->fill.entries, 1.0);
  }

  // If so, Cholesky is tried first, since it is half of the work.
  bool MayBePositive() const {
    if (analysis->method != Method::kDiagonal || HasMuchWork()) return false;
    Sparse skew = matrix_ - Sparse(matrix_.adjoint());  // a stored zero needs its mirror image too
    return skew.nonZeros() == matrix_.nonZeros() && (skew.coeffs() == Scalar(0)).all() &&
           (matrix_.diagonal().real().array() > 0).all();
  }

  void Scale(const Scales& given) {
    scales_.rows(analysis->row_place) = given.rows;
    scales_.columns(analysis->column_place) = given.columns;
    for (int32_t column = 0; column < size(); ++column)
      for (typename Sparse::InnerIterator it(matrix_, column); it; ++it)
        it.valueRef() = it.value() * scales_.columns[column] * scales_.rows[it.row()];
  }

  bool Factor() {
    Budget budget;
    bool has_pivots = is_cholesky_ && !HasMuchWork() ? FactorLdl(budget) : FactorLu(budget);
    if (has_pivots && (!is_cholesky_ || (pivots_.real().array() > 0).all())) return true;
    lu_ = nullptr, ldl_ = nullptr;
    return false;
  }

  bool FactorLdl(Budget& budget) {
    budget.Take(kEntryBytes * (analysis->fill.entries + 4.0 * size()));
    if ((ldl_ = std::make_unique<Ldl>(matrix_))->info() != Eigen::Success) return false;
    pivots_ = ldl_->vectorD();
    return true;
  }

  bool FactorLu(Budget& budget) {
    if (matrix_.nonZeros() < size()) return false;  // a row is empty, and Eigen would size nothing
    lu_ = std::make_unique<Lu>(HasMuchWork(), analysis->fill.entries / matrix_.nonZeros());
    budget.Take(lu_->WorkBytes(matrix_));
    if (analysis->method <= Method::kDiagonal)
      lu_->setPivotThreshold(is_cholesky_ ? 0 : kDiagonalThreshold);
    lu_->compute(matrix_);
    if (lu_->info() != Eigen::Success) return false;
    pivots_.resize(size());
    for (int32_t j = 0; j < size(); ++j)
      for (typename Lu::SCMatrix::InnerIterator it(lu_->matrixU().m_mapL, j); it; ++it)
        if (it.row() == j) {
          pivots_[j] = it.value();
          break;
        }
    // Under Cholesky, Eigen leaves the diagonal only where that has become zero.
    return !is_cholesky_ || lu_->rowsPermutation().indices() == lu_->colsPermutation().indices();
  }

  Dense Substituted(const Dense& b, bool transposed) const {
    if (ldl_) return ldl_->solve(b);
    return transposed ? Dense(lu_->transpose().solve(b)) : Dense(lu_->solve(b));
  }

  const Residuals<Scalar>& ResidualsOf(bool transposed) const {
    transposed |= is_cholesky_ && !Eigen::NumTraits<Scalar>::IsComplex;  // it is symmetric
    std::lock_guard lock(mutex_);
    auto& made = residuals_[transposed];
    return made ? *made : made.emplace(matrix_, transposed ? scales_.rows : scales_.columns, transposed);
  }

  double Refine(Dense& x, const Dense& b, bool transposed, double tolerance) const {
    const Residuals<Scalar>& residuals = ResidualsOf(transposed);
    Dense rest;
    BackwardError error = residuals.Measure(b, x, rest);
    for (int n = 0; n < kMostRefinements && std::isfinite(error.by_rows); ++n) {
      // Once the error by rows is good, the steps are judged by the finer one.
      bool is_good = error.by_rows <= tolerance;
      if (is_good && error.by_entries <= kEntrySlack * tolerance) break;
      Dense next = x + Substituted(rest, transposed);
      BackwardError after = residuals.Measure(b, next, rest);
      double ratio = is_good ? after.by_entries / error.by_entries : after.by_rows / error.by_rows;
      if (!(ratio < 1) || (is_good && after.by_rows > tolerance)) break;
      x.swap(next), error = after;
      if (ratio > 0.5) break;
    }
    return error.by_rows;
  }

  template <typename Matrix>
  static void Append(std::vector<Eigen::Triplet<Scalar>>& entries, const Matrix& part, int32_t j) {
    for (typename Matrix::InnerIterator it(part, j); it; ++it)
      entries.emplace_back(it.index(), j, it.value());
  }

  Sparse matrix_;  // reordered and scaled
  Scales scales_;  // in that order
  std::unique_ptr<Lu> lu_;
  std::unique_ptr<Ldl> ldl_;
  Vector pivots_;
  bool is_cholesky_ = false;
  mutable std::mutex mutex_;
  mutable std::optional<Residuals<Scalar>> residuals_[2];  // the second is of the transpose
};

}  // namespace sparse_jit
