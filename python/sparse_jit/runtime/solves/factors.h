// The factors of one matrix, from either library, and what can be asked of them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <random>

#include "eigen_factors.h"
#include "pardiso/factors.h"
#include "residual.h"
#include "scaling.h"

namespace sparse_jit {

// The least share of the largest candidate that lets the diagonal be the pivot.
constexpr double kDiagonalThreshold = 0.01, kSaddleThreshold = 1e-10;
constexpr double kLeastTolerance = 16 * std::numeric_limits<double>::epsilon();

template <typename Scalar>
class Factors {
 public:
  using Sparse = typename Decomposition<Scalar>::Sparse;
  using Dense = typename Decomposition<Scalar>::Dense;
  using Vector = typename Decomposition<Scalar>::Vector;

  static constexpr double kEntryBytes = Decomposition<Scalar>::kEntryBytes;

  const std::shared_ptr<const Analysis> analysis;
  const std::shared_ptr<const Vector> values;  // the values as they were given
  // This is the last method that was tried for this matrix. No later method gave better factors.
  mutable std::atomic<Method> last_tried;

  // `scaling` is called only if Cholesky will not do.
  Factors(std::shared_ptr<const Analysis> pattern, std::shared_ptr<const Vector> given, Symmetry symmetry,
          const std::function<Scales()>& scaling)
      : analysis(std::move(pattern)), values(std::move(given)), last_tried(analysis->method),
        scales_(size()), is_hermitian_(symmetry >= Symmetry::kHermitian) {
    Budget().Take(3 * kEntryBytes * analysis->reordered.nonZeros());
    Arrange();
    if (values->hasNaN()) return;
    Method method = analysis->method;
    bool is_half_the_work = IsPardiso(method) || (method == Method::kDiagonal && !analysis->fill.HasMuchWork());
    if (IsCholesky(method) || (symmetry == Symmetry::kMayBePositive && is_half_the_work)) FactorAsPositive();
    if (parts_ || IsCholesky(method)) return;
    Scale(scaling());
    Factor(std::min(symmetry, Symmetry::kHermitian));
  }

  int32_t size() const { return analysis->size(); }

  // Factoring fails if a pivot is exactly zero, if one is not positive under Cholesky, or if an
  // entry is NaN.
  bool HasFailed() const { return !parts_; }
  bool IsPerturbed() const { return parts_ && parts_->is_perturbed; }

  // Only Eigen's factorisations have triangles.
  const Triangles<Scalar>& triangles() const { return static_cast<const Triangles<Scalar>&>(*parts_); }

  // Returns the sign of the determinant, and the logarithm of its absolute value.
  std::pair<Scalar, double> LogDeterminant() const {
    if (values->hasNaN()) return {kNan, kNan};
    if (HasFailed()) return {0, -INFINITY};
    Eigen::PermutationMatrix<Eigen::Dynamic> swaps(size());
    for (int32_t n = 0; n < size(); ++n) swaps.indices()[Row(n)] = Column(n);
    const Vector& pivots = triangles().pivots;
    Scalar sign = pivots.cwiseSign().prod() * double(swaps.determinant());
    auto exponent = [](double scale) { return std::logb(scale); };
    double exponents = (scales_.rows.unaryExpr(exponent) + scales_.columns.unaryExpr(exponent)).sum();
    return {sign / std::abs(sign), pivots.array().abs().log().sum() - exponents * std::log(2.0)};
  }

  // Solves with the matrix or its transpose. The solution is refined until its backward error is
  // within `tolerance`, or stops falling. That error, by rows, is returned too.
  std::pair<Dense, double> Solve(const Dense& right, bool transposed, double tolerance) const {
    if (HasFailed()) return {Dense::Constant(size(), right.cols(), kNan), INFINITY};
    if (transposed && is_hermitian_) {
      auto [x, error] = Solve(right.conjugate(), false, tolerance);
      return {x.conjugate(), error};
    }
    const Ints &rows = transposed ? analysis->column_place : analysis->row_place;
    const Ints &columns = transposed ? analysis->row_place : analysis->column_place;
    const Eigen::ArrayXd &before = transposed ? scales_.columns : scales_.rows;
    const Eigen::ArrayXd &after = transposed ? scales_.rows : scales_.columns;
    Dense b(size(), right.cols());
    for (Eigen::Index n = 0; n < b.cols(); ++n)
      for (int32_t i = 0; i < size(); ++i) b(rows[i], n) = right(i, n) * before[rows[i]];
    Dense x = parts_->Substituted(b, transposed);
    double error = Refine(x, b, transposed, tolerance);
    for (Eigen::Index n = 0; n < b.cols(); ++n)
      for (int32_t i = 0; i < size(); ++i) b(i, n) = x(columns[i], n) * after[columns[i]];
    return {std::move(b), error};
  }

  // Estimates how far the product of the factors is from the matrix, by a solve that is not
  // refined.
  double Error() const {
    if (HasFailed() || is_positive_) return HasFailed() ? INFINITY : 0;
    std::minstd_rand random;
    auto draw = [&] { return Scalar(2.0 * random() / random.max() - 1); };
    Dense b = matrix_ * Vector(Vector::NullaryExpr(size(), draw)), rest;
    return ResidualsOf(false).Measure(b, parts_->Substituted(b, false), rest).by_rows;
  }

  double Entries() const { return 2 * matrix_.nonZeros() + (parts_ ? parts_->entries : 0); }

  // These return where a row and a column of the matrix are in the triangles, and what their entry
  // was multiplied by.
  int32_t Row(int32_t row) const { return triangles().Row(analysis->row_place[row]); }
  int32_t Column(int32_t column) const { return triangles().Column(analysis->column_place[column]); }
  double ScaleOf(int32_t row, int32_t column) const {
    return scales_.rows[analysis->row_place[row]] * scales_.columns[analysis->column_place[column]];
  }

 private:
  static constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  static constexpr int kMostRefinements = 6;
  // Good factors leave up to this many times more error by entries than by rows.
  static constexpr double kEntrySlack = 64;

  void Arrange() {
    const Numbered& numbered = analysis->reordered;
    matrix_.resize(size(), size()), matrix_.resizeNonZeros(numbered.nonZeros());
    std::copy_n(numbered.outerIndexPtr(), size() + 1, matrix_.outerIndexPtr());
    std::copy_n(numbered.innerIndexPtr(), numbered.nonZeros(), matrix_.innerIndexPtr());
    matrix_.coeffs() = numbered.coeffs().unaryExpr([given = values->data()](int32_t n) {
      Scalar value = given[std::abs(n) - 1];
      return n > 0 ? value : Eigen::numext::conj(value);
    });
  }

  void Scale(const Scales& given) {
    scales_.rows(analysis->row_place) = given.rows;
    scales_.columns(analysis->column_place) = given.columns;
    is_hermitian_ &= analysis->method <= Method::kDiagonal && (given.rows == given.columns).all();
    for (int32_t column = 0; column < size(); ++column)
      for (typename Sparse::InnerIterator it(matrix_, column); it; ++it)
        it.valueRef() = it.value() * scales_.columns[column] * scales_.rows[it.row()];
  }

  void FactorAsPositive() {
    const Fill& fill = analysis->fill;
    if (IsPardiso(analysis->method)) {
      parts_ = PardisoFactors<Scalar>::Of(matrix_, *analysis, Symmetry::kMayBePositive);
    } else {
      auto made = fill.HasMuchWork() ? EigenLu<Scalar>::Of(matrix_, fill, 0, true) : EigenLdl<Scalar>::Of(matrix_, fill);
      // With a threshold of zero, LU leaves the diagonal only where that has become zero.
      if (made && made->is_hermitian && (made->pivots.real().array() > 0).all()) parts_ = std::move(made);
    }
    is_positive_ = bool(parts_);
  }

  void Factor(Symmetry symmetry) {
    Method method = analysis->method;
    const Fill& fill = analysis->fill;
    if (IsPardiso(method)) {
      parts_ = PardisoFactors<Scalar>::Of(matrix_, *analysis, symmetry);
      return;
    }
    if (method == Method::kSaddle && is_hermitian_ && !fill.HasMuchWork()) parts_ = EigenLdl<Scalar>::Of(matrix_, fill);
    double threshold = method == Method::kSaddle ? kSaddleThreshold : method == Method::kDiagonal ? kDiagonalThreshold : 1;
    if (!parts_) parts_ = EigenLu<Scalar>::Of(matrix_, fill, threshold, is_hermitian_);
  }

  const Residuals<Scalar>& ResidualsOf(bool transposed) const {
    // A real Hermitian matrix is its own transpose.
    transposed |= is_hermitian_ && !Eigen::NumTraits<Scalar>::IsComplex;
    std::lock_guard lock(mutex_);
    auto& made = residuals_[transposed];
    return made ? *made : made.emplace(matrix_, transposed ? scales_.rows : scales_.columns, transposed);
  }

  double Refine(Dense& x, const Dense& b, bool transposed, double tolerance) const {
    const Residuals<Scalar>& residuals = ResidualsOf(transposed);
    Dense rest;
    BackwardError error = residuals.Measure(b, x, rest);
    for (int n = 0; n < kMostRefinements && std::isfinite(error.by_rows); ++n) {
      // Once the error by rows is good, the steps are judged by the error by entries.
      bool is_good = error.by_rows <= tolerance;
      if (is_good && error.by_entries <= kEntrySlack * tolerance) break;
      Dense next = x + parts_->Substituted(rest, transposed);
      BackwardError after = residuals.Measure(b, next, rest);
      double ratio = is_good ? after.by_entries / error.by_entries : after.by_rows / error.by_rows;
      if (!(ratio < 1) || (is_good && after.by_rows > tolerance)) break;
      x.swap(next), error = after;
      if (ratio > 0.5) break;
    }
    return error.by_rows;
  }

  Sparse matrix_;  // reordered and scaled
  Scales scales_;  // in the order of `matrix_`
  // These describe `matrix_`, as it is reordered and scaled.
  bool is_hermitian_, is_positive_ = false;
  std::unique_ptr<const Decomposition<Scalar>> parts_;
  mutable std::mutex mutex_;
  mutable std::optional<Residuals<Scalar>> residuals_[2];  // The second is for the transpose.
};

}  // namespace sparse_jit
