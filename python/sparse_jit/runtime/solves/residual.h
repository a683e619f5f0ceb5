// The backward error of a solution: by how much the matrix and the right side would have to change
// for it to be exact.
#pragma once

#include <Eigen/SparseCore>
#include <complex>
#include <limits>

namespace sparse_jit {

struct BackwardError {
  double by_rows = 0;  // relative to the size of each row
  double by_entries = 0;  // relative to each entry, in the rows where that is meaningful
};

// `Size` is within a factor of 1.5 of the absolute value, and needs no square root.
inline double Size(double x) { return std::abs(x); }
inline double Size(std::complex<double> x) { return std::abs(x.real()) + std::abs(x.imag()); }

// Measures the residuals of systems with one matrix, or with its transpose.
template <typename Scalar>
class Residuals {
 public:
  using Sparse = Eigen::SparseMatrix<Scalar>;
  using Dense = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic>;

  // An unknown of the scaled system, times its unit, is the caller's unknown.
  Residuals(const Sparse& matrix, const Eigen::ArrayXd& units, bool transposed)
      : copy_(transposed ? Sparse() : Sparse(matrix.transpose())), rows_(transposed ? matrix : copy_),
        units_(units), sums_(Eigen::ArrayXd::Zero(units.size())), unscaled_sums_(sums_) {
    for (int32_t row = 0; row < rows_.cols(); ++row)
      for (typename Sparse::InnerIterator it(rows_, row); it; ++it)
        sums_[row] += Size(it.value()), unscaled_sums_[row] += Size(it.value()) / units[it.index()];
  }

  // Sets `rest` to `b - matrix @ x`, and returns the backward error. A right side that is not
  // finite is not judged.
  BackwardError Measure(const Dense& b, const Dense& x, Dense& rest) const {
    BackwardError error;
    rest.resize(b.rows(), b.cols());
    for (Eigen::Index n = 0; n < b.cols(); ++n) {
      if (x.col(n).allFinite()) MeasureOne(&b(0, n), &x(0, n), &rest(0, n), error);
      else if (b.col(n).allFinite()) return {INFINITY, INFINITY};
      else rest.col(n).setZero();
    }
    return error;
  }

 private:
  // A sum of this many terms errs as much as a good solution does.
  static constexpr double kLongRow = 256;
  static constexpr double kNoise = 1e-11;
  static constexpr double kUnderflow = std::numeric_limits<double>::min() * 0x1p60;

  void MeasureOne(const Scalar* b, const Scalar* x, Scalar* rest, BackwardError& error) const {
    Eigen::Map<const Eigen::Array<Scalar, Eigen::Dynamic, 1>> unknowns(x, units_.size());
    auto sizes = unknowns.unaryExpr([](Scalar unknown) { return Size(unknown); });
    double largest = sizes.maxCoeff(), largest_unscaled = (sizes * units_).maxCoeff();
    const int32_t *starts = rows_.outerIndexPtr(), *columns = rows_.innerIndexPtr();
    const Scalar* values = rows_.valuePtr();
    auto [by_rows, by_entries] = error;
    for (int32_t row = 0; row < rows_.cols(); ++row) {
      Scalar left = b[row];
      double terms = Size(left) + kUnderflow;
      for (int32_t e = starts[row]; e < starts[row + 1]; ++e) {
        Scalar term = values[e] * x[columns[e]];
        left -= term, terms += Size(term);
      }
      rest[row] = left;
      // The solution has to be good both as it is scaled and in the caller's units.
      double whole = std::min(sums_[row] * largest, unscaled_sums_[row] * largest_unscaled);
      double miss = Size(left), weight = 1 + (starts[row + 1] - starts[row]) / kLongRow;
      if (miss > by_rows * weight * (terms + whole)) by_rows = miss / (weight * (terms + whole));
      // Where the exact solution has only zeros, the terms are noise (Arioli, Demmel and Duff).
      if (miss > by_entries * weight * terms && terms > kNoise * whole) by_entries = miss / (weight * terms);
    }
    error = {by_rows, by_entries};
  }

  const Sparse copy_;
  const Sparse& rows_;  // the system's rows, stored as columns
  const Eigen::ArrayXd& units_;
  Eigen::ArrayXd sums_, unscaled_sums_;
};

}  // namespace sparse_jit
