// The factors of one matrix, from Eigen, and what can be asked of them.
#pragma once

#include <Eigen/SparseCholesky>
#include <Eigen/SparseLU>
#include <memory>

#include "analysis.h"

namespace sparse_jit {

constexpr double kDiagonalThreshold = 0.01;  // of the largest candidate for a pivot

// Eigen reorders by the elimination tree only if it is given an order to begin with.
struct KeepOrder {
  template <typename Matrix, typename Order>
  void operator()(const Matrix& matrix, Order& order) { order.setIdentity(matrix.cols()); }
};

// Wider panels and supernodes than Eigen's own give the BLAS larger blocks: 15% on a 3-D mesh.
template <typename Sparse>
struct WideLu : Eigen::SparseLU<Sparse, KeepOrder> {
  explicit WideLu(bool is_wide) {
    if (is_wide) this->m_perfv.panel_size = 32, this->m_perfv.maxsuper = 256;
  }
};

template <typename Scalar>
class Factors {
 public:
  using Sparse = Eigen::SparseMatrix<Scalar>;
  using Dense = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic>;
  using Vector = Eigen::Matrix<Scalar, Eigen::Dynamic, 1>;

  const std::shared_ptr<const Analysis> analysis;
  const Vector values;  // as they were given

  Factors(std::shared_ptr<const Analysis> pattern, Vector given)
      : analysis(std::move(pattern)), values(std::move(given)) {
    is_cholesky_ = analysis->method == Method::kCholesky;
    Arrange();
    if (!is_cholesky_ && MayBePositive()) {  // then half of the work will do
      is_cholesky_ = true, Try();
      if (!has_failed_) return;
      is_cholesky_ = false, ldl_ = nullptr;
    }
    Try();
  }

  int32_t size() const { return analysis->size(); }

  // Their product is the determinant.
  Vector Pivots() const { return has_failed_ ? pivots_ : pivots_.cwiseQuotient(scales_).eval(); }

  // With the matrix or its transpose. The result is NaN if the matrix has no such factors.
  Dense Solve(const Dense& right, bool transposed) const {
    if (has_failed_) return Dense::Constant(size(), right.cols(), kNan);
    if (transposed && is_cholesky_) return Solve(right.conjugate(), false).conjugate();
    const Ints &rows = analysis->row_place, &columns = analysis->column_place;
    Dense b(size(), right.cols());
    b(transposed ? columns : rows, Eigen::all) = right;
    if (!transposed) b.array().colwise() *= scales_.array();
    Dense x = Refined(b, transposed);
    if (transposed) x.array().colwise() *= scales_.array();
    return x(transposed ? rows : columns, Eigen::all);
  }

  bool HasFailed() const { return has_failed_; }

  double Entries() const {
    if (has_failed_ || ldl_) return 2 * matrix_.nonZeros() + analysis->fill.entries;
    return 2 * matrix_.nonZeros() + lu_->nnzL() + lu_->nnzU();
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

  // Where a row and a column of the matrix are in `Packed`, and what that row was multiplied by.
  int32_t Row(int32_t row) const {
    return lu_ ? lu_->rowsPermutation().indices()[analysis->row_place[row]] : analysis->row_place[row];
  }
  int32_t Column(int32_t column) const {
    int32_t place = analysis->column_place[column];
    return lu_ ? lu_->colsPermutation().indices()[place] : place;
  }
  Scalar Scale(int32_t row) const { return scales_[analysis->row_place[row]]; }

 private:
  using Lu = WideLu<Sparse>;
  using Ldl = Eigen::SimplicialLDLT<Sparse, Eigen::Upper, Eigen::NaturalOrdering<int32_t>>;

  static constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  static constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
  // Multiplications for each entry of the factor. Beyond so many, LU is quicker than Cholesky in
  // spite of twice the work, since Eigen has supernodes for it alone.
  static constexpr double kSupernodalWork = 64;
  static constexpr int kMostRefinements = 3;

  bool HasWork(double least) const {
    return analysis->fill.multiplications >= least * analysis->fill.entries;
  }

  bool MayBePositive() const {
    if (analysis->method != Method::kDiagonal || HasWork(kSupernodalWork)) return false;
    Sparse skew = matrix_ - Sparse(matrix_.adjoint());  // a stored zero needs its mirror image too
    return skew.nonZeros() == matrix_.nonZeros() && (skew.coeffs() == Scalar(0)).all() &&
           (matrix_.diagonal().real().array() > 0).all();
  }

  void Arrange() {
    const Numbered& numbers = analysis->reordered;
    matrix_ = numbers.unaryExpr([&](int32_t n) {
      return n > 0 ? values[n - 1] : Eigen::numext::conj(values[-n - 1]);
    });
  }

  // LU scales each row by a power of two, so that pivots are chosen among comparable numbers.
  void Try() {
    Eigen::VectorXd sums = matrix_.cwiseAbs() * Eigen::VectorXd::Ones(size());
    scales_ = sums.unaryExpr([&](double sum) {
      return !(sum > 0) ? 0 : is_cholesky_ ? 1 : std::ldexp(1.0, -std::max(std::ilogb(sum), -1000));
    });
    matrix_ = scales_.template cast<Scalar>().asDiagonal() * matrix_;
    Eigen::VectorXd sizes = matrix_.cwiseAbs().transpose() * Eigen::VectorXd::Ones(size());
    pivots_ = Vector::Constant(size(), is_cholesky_ || !values.allFinite() ? kNan : 0);
    if (values.allFinite() && sizes.minCoeff() > 0 && (scales_.array() > 0).all()) Factor(sizes);
  }

  void Factor(const Eigen::VectorXd& column_sizes) {
    Vector pivots(size());
    if (is_cholesky_ && !HasWork(kSupernodalWork)) {
      if ((ldl_ = std::make_unique<Ldl>(matrix_))->info() != Eigen::Success) return;
      pivots = ldl_->vectorD();
    } else if (!FactorLu(pivots)) {
      return;
    }
    // A pivot that is mere rounding error would give a plausible answer for a singular matrix.
    double least = 64 * kEpsilon * size();
    int32_t doubtful = -1;
    for (int32_t n = 0; n < size(); ++n) {
      int32_t place = lu_ ? lu_->colsPermutation().indices()[n] : n;
      bool is_swapped = lu_ && lu_->rowsPermutation().indices()[n] != place;
      double pivot = is_cholesky_ ? std::real(pivots[place]) : std::abs(pivots[place]);
      double scale = is_cholesky_ ? std::abs(matrix_.coeff(n, n)) : column_sizes[n];
      if (!(pivot > 8 * kEpsilon * scale) || (is_cholesky_ && is_swapped)) return;
      if (pivot < least * scale) least = pivot / scale, doubtful = n;
    }
    if (doubtful >= 0 && !(16 * kEpsilon * Condition(doubtful, column_sizes) < 1)) return;
    if (!is_cholesky_) pivots[0] *= Parity();
    pivots_ = pivots, has_failed_ = false;
  }

  // A lower bound on that of the equilibrated matrix: one step of Hager's method, from a column.
  double Condition(int32_t column, const Eigen::VectorXd& column_sizes) const {
    Eigen::ArrayXd roots = matrix_.diagonal().cwiseAbs().cwiseSqrt();
    Dense signs = Substituted(Vector::Unit(size(), column), true).cwiseSign();
    if (lu_) signs = signs.conjugate().eval();
    if (is_cholesky_) signs.array().col(0) *= roots;
    Eigen::ArrayXd sizes = Substituted(signs, false).cwiseAbs();
    return (sizes * (is_cholesky_ ? roots : column_sizes.array().eval())).maxCoeff();
  }

  bool FactorLu(Vector& pivots) {
    lu_ = std::make_unique<Lu>(HasWork(kSupernodalWork));
    if (analysis->method != Method::kPartial)
      lu_->setPivotThreshold(is_cholesky_ ? 0 : kDiagonalThreshold);
    lu_->compute(matrix_);
    if (lu_->lastErrorMessage().find("UNABLE") != std::string::npos) throw std::bad_alloc();
    if (lu_->info() != Eigen::Success) return false;
    for (int32_t j = 0; j < size(); ++j)
      for (typename Lu::SCMatrix::InnerIterator it(lu_->matrixU().m_mapL, j); it; ++it)
        if (it.row() == j) {
          pivots[j] = it.value();
          break;
        }
    return true;
  }

  double Parity() const {
    Eigen::PermutationMatrix<Eigen::Dynamic> swaps(size());
    for (int32_t n = 0; n < size(); ++n) swaps.indices()[Row(n)] = Column(n);
    return swaps.determinant();
  }

  Dense Substituted(const Dense& b, bool transposed) const {
    if (ldl_) return ldl_->solve(b);
    return transposed ? Dense(lu_->transpose().solve(b)) : Dense(lu_->solve(b));
  }

  // Pivots from the diagonal may be small, and what they cost in accuracy is made up here.
  Dense Refined(const Dense& b, bool transposed) const {
    Dense x = Substituted(b, transposed);
    for (int n = 0; n < kMostRefinements && !is_cholesky_; ++n) {
      Dense rest = transposed ? Dense(b - matrix_.transpose() * x) : Dense(b - matrix_ * x);
      auto largest = [](const Dense& m) { return m.cwiseAbs().colwise().maxCoeff().array().eval(); };
      if (!(largest(rest) > 16 * kEpsilon * (largest(x) + largest(b))).any()) break;
      x += Substituted(rest, transposed);
    }
    return x;
  }

  template <typename Matrix>
  static void Append(std::vector<Eigen::Triplet<Scalar>>& entries, const Matrix& part, int32_t j) {
    for (typename Matrix::InnerIterator it(part, j); it; ++it)
      entries.emplace_back(it.index(), j, it.value());
  }

  Sparse matrix_;  // reordered and scaled
  Eigen::VectorXd scales_;
  std::unique_ptr<Lu> lu_;
  std::unique_ptr<Ldl> ldl_;
  Vector pivots_;
  bool is_cholesky_, has_failed_ = true;
};

}  // namespace sparse_jit
