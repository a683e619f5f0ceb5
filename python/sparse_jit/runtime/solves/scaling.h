// Powers of two for the rows and the columns, so that pivots are chosen among comparable numbers.
#pragma once

#include <cmath>

#include "analysis.h"

namespace sparse_jit {

// The exponents of a matrix's entries, and exponents for its rows and columns that offset them.
class Exponents {
 public:
  using Array = Eigen::ArrayXf;

  Exponents(const Rows& rows, const Eigen::ArrayXd& sizes)
      : rows_(rows), of_entries_(sizes.unaryExpr([](double size) { return float(std::logb(size)); })) {}

  // Returns the best of three scalings. Scaling the rows first is blind to the rows' units, and
  // scaling the columns first is blind to the columns' units. Means cope with both, but tiny
  // entries mislead them. All three leave no entry above one, so the best is the one that leaves
  // the largest determinant.
  Array ForColumns() const {
    Array none = Array::Zero(rows_.size), best;
    double most = -INFINITY;
    auto gain_of = [&](const Array& start) {
      Array of_rows = OffsetMaxima(start, false), of_columns = OffsetMaxima(of_rows, true);
      double total = (of_rows + of_columns).cast<double>().sum(), gain = total - most;
      if (gain > 0) most = total, best = of_columns;
      return gain;
    };
    gain_of(none), gain_of(OffsetMaxima(none, true));
    // The means are those of Curtis and Reid, found by over-relaxation for as long as that helps.
    Array of_rows = none, of_columns = none;
    for (int passes = kFirstPasses; passes <= kMostPasses; passes *= 2) {
      float step = 2 - 3.0f / passes;
      for (int pass = 0; pass < passes; ++pass) {
        of_rows += (pass ? step : 1) * (OffsetMeans(of_columns, false) - of_rows);
        of_columns += (pass ? step : 1) * (OffsetMeans(of_rows, true) - of_columns);
      }
      if (gain_of(of_columns.round()) < kLeastGain * rows_.size) break;
    }
    return best;
  }

 private:
  static constexpr int kFirstPasses = 4, kMostPasses = 256;
  static constexpr double kLeastGain = 0.25;  // bits of the determinant for each row

  // `visit` gets the row, or the column, of each entry that is not zero, and its scaled exponent.
  template <typename Visit>
  void ForEach(const Array& other_side, bool by_columns, Visit visit) const {
    rows_.ForEach([&](int32_t row, int32_t column, int32_t e) {
      if (by_columns) std::swap(row, column);
      if (std::isfinite(of_entries_[e])) visit(row, of_entries_[e] + other_side[column]);
    });
  }

  Array OffsetMaxima(const Array& other_side, bool by_columns) const {
    Array maxima = Array::Constant(rows_.size, -INFINITY);
    ForEach(other_side, by_columns, [&](int32_t n, float e) { maxima[n] = std::max(maxima[n], e); });
    return maxima.isFinite().select(-maxima, 0);
  }

  Array OffsetMeans(const Array& other_side, bool by_columns) const {
    Array sums = Array::Zero(rows_.size), counts = sums;
    ForEach(other_side, by_columns, [&](int32_t n, float e) { sums[n] += e, ++counts[n]; });
    return -sums / counts.max(1.0f);
  }

  const Rows& rows_;
  Array of_entries_;
};

struct Scales {
  Eigen::ArrayXd rows, columns;

  explicit Scales(int32_t size) : rows(Eigen::ArrayXd::Ones(size)), columns(rows) {}

  // `sizes` are the absolute values of the entries.
  Scales(const Rows& matrix, const Eigen::ArrayXd& sizes) : Scales(matrix.size) {
    FitRows(matrix, sizes);
    Eigen::ArrayXd largest = Eigen::ArrayXd::Zero(matrix.size);
    matrix.ForEach([&](int32_t row, int32_t column, int32_t e) {
      largest[column] = std::max(largest[column], sizes[e] * rows[row]);
    });
    if (largest.minCoeff() >= kSmallColumn) return;
    Exponents::Array exponents = Exponents(matrix, sizes).ForColumns();
    // No column's scale is above one, so that no entry overflows before its row is scaled.
    columns = (exponents - exponents.maxCoeff()).unaryExpr(&PowerOfTwo);
    FitRows(matrix, sizes);
  }

  // Returns scales that keep a matrix symmetric. Each of the `squares` is a row's scale times its
  // column's.
  static Scales Symmetric(const Eigen::ArrayXd& squares) {
    Scales scales(squares.size());
    scales.columns = scales.rows = squares.unaryExpr([](double x) { return PowerOfTwo(std::floor(std::logb(x) / 2)); });
    return scales;
  }

 private:
  static constexpr double kSmallColumn = 1.0 / 256;

  static double PowerOfTwo(float exponent) { return std::ldexp(1.0, std::clamp<float>(exponent, -1000, 1000)); }

  // Scales the rows by their sums and not by their maxima. A long row, which would cause much
  // fill-in, is then a late pivot.
  void FitRows(const Rows& matrix, const Eigen::ArrayXd& sizes) {
    rows.setZero();
    matrix.ForEach([&](int32_t row, int32_t column, int32_t e) { rows[row] += sizes[e] * columns[column]; });
    rows = rows.unaryExpr([](double sum) { return PowerOfTwo(-std::logb(sum)); });
  }
};

}  // namespace sparse_jit
