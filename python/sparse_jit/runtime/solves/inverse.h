// Some elements of a matrix's inverse, from its factors, for the gradient of a log-determinant.
#pragma once

#include <algorithm>

#include "solver.h"

namespace sparse_jit {

// The inverse Z of L U, wherever the transposes of the factors have entries. Takahashi's recurrence
// needs no other elements. It goes by supernodes, so that the BLAS does its work.
//
// A supernode K is a run of pivots whose columns in L share their rows R, and whose rows in U share
// their columns C. With L' = L[R,K] inv(L[K,K]) and U' = inv(U[K,K]) U[K,C]:
//
//     Z[C,K] = -Z[C,R] L'
//     Z[K,R] = -U' Z[C,R]
//     Z[K,K] = inv(U[K,K]) inv(L[K,K]) - U' Z[C,K]
template <typename Scalar>
class SelectedInverse {
 public:
  explicit SelectedInverse(const Triangles<Scalar>& factors)
      : is_hermitian_(factors.is_hermitian), supernode_of_(factors.pivots.size()) {
    FindSupernodes(factors);
    CopyFactors(factors);
    for (int32_t k = first_.size() - 2; k >= 0; --k) Invert(k);
  }

  std::optional<Scalar> At(int32_t row, int32_t column) {
    bool is_below = row >= first_[supernode_of_[column]];
    if (!is_below) std::swap(row, column);
    int32_t k = supernode_of_[column];
    Side& side = is_below ? Upper() : lower_;
    const int32_t *begin = side.Indices(k), *end = side.Indices(k + 1), *found = std::lower_bound(begin, end, row);
    if (found == end || *found != row) return std::nullopt;
    Scalar value = Panel(side, k)(found - begin, column - first_[k]);
    return is_below || !is_hermitian_ ? value : Eigen::numext::conj(value);
  }

 private:
  using Dense = typename Triangles<Scalar>::Dense;
  using Block = Eigen::Map<Dense>;

  static constexpr int32_t kWidest = 128;

  // A dense panel for each supernode. The panels of L have the rows K and R, and become the
  // transpose of Z. The panels of the transpose of U have the rows K and C, and become Z.
  struct Side {
    std::vector<int64_t> index_starts{0}, value_starts{0};
    Ints indices;
    std::vector<Scalar> values;

    int32_t* Indices(int32_t k) { return indices.data() + index_starts[k]; }
    int32_t Height(int32_t k) const { return index_starts[k + 1] - index_starts[k]; }

    void Add(int64_t width, int64_t rest) {
      index_starts.push_back(index_starts.back() + width + rest);
      value_starts.push_back(value_starts.back() + (width + rest) * width);
    }
  };

  // A Hermitian matrix has one side only, which becomes Z.
  Side& Upper() { return is_hermitian_ ? lower_ : upper_; }
  int32_t Width(int32_t k) const { return first_[k + 1] - first_[k]; }
  Block Panel(Side& side, int32_t k) { return {side.values.data() + side.value_starts[k], side.Height(k), Width(k)}; }

  // If two neighbours are linked both ways, elimination has given the second all the entries of the
  // first. So equal counts mean equal patterns.
  void FindSupernodes(const Triangles<Scalar>& factors) {
    int32_t size = supernode_of_.size();
    Ints below(size), beside(size), links(size);
    for (int32_t j = 0; j < size; ++j) {
      factors.ReadColumn(j, column_);
      for (const auto& [i, _] : column_)
        if (i > j) ++below[j], links[j] += i == j + 1;
        else if (i < j && !is_hermitian_) ++beside[i], links[i] += i == j - 1;
    }
    for (int32_t j = 0; j < size; ++j) {
      supernode_of_[j] = first_.size() - 1;
      bool is_nested = links[j] == (is_hermitian_ ? 1 : 2) && below[j] == below[j + 1] + 1 &&
                       (is_hermitian_ || beside[j] == beside[j + 1] + 1);
      int32_t width = j + 1 - first_.back();
      if (is_nested && width < kWidest) continue;
      first_.push_back(j + 1), lower_.Add(width, below[j]);
      if (!is_hermitian_) upper_.Add(width, beside[j]);
    }
    for (Side* side : {&lower_, &upper_})
      side->indices.resize(side->index_starts.back()), side->values.resize(side->value_starts.back());
  }

  void CopyFactors(const Triangles<Scalar>& factors) {
    // `places` is for the panels of L, and `filled` for the panels of U.
    Ints places(supernode_of_.size()), filled(first_.size());
    for (int32_t j = 0; j < int32_t(supernode_of_.size()); ++j) {
      factors.ReadColumn(j, column_);
      int32_t k = supernode_of_[j];
      if (j == first_[k]) {
        int32_t *begin = lower_.Indices(k), *end = begin;
        for (const auto& [i, _] : column_)
          if (i >= j) *end++ = i;
        std::sort(begin, end);
        for (int32_t* at = begin; at < end; ++at) places[*at] = at - begin;
      }
      Scalar* panel_column = &Panel(lower_, k)(0, j - first_[k]);
      for (const auto& [i, value] : column_) {
        if (i >= j) panel_column[places[i]] = value;
        if (i > j || is_hermitian_) continue;
        int32_t other = supernode_of_[i], *indices = upper_.Indices(other), &count = filled[other];
        if (!count || indices[count - 1] != j) indices[count++] = j;
        Panel(upper_, other)(count - 1, i - first_[other]) = value;
      }
    }
  }

  // Calls `put` with a place in `rows`, a place in `columns` and the element that `side` has there,
  // for all the rows that are no earlier than their column's supernode.
  template <typename Put>
  void Gather(Side& side, const int32_t* rows, int32_t height, const int32_t* columns, int32_t width, Put put) {
    places_.resize(height);
    for (int32_t n = 0, top = 0; n < width;) {
      int32_t k = supernode_of_[columns[n]], *begin = side.Indices(k), *end = side.Indices(k + 1), *at = begin;
      while (top < height && rows[top] < first_[k]) ++top;
      for (int32_t m = top; m < height; ++m) {
        if (*at != rows[m]) at = std::lower_bound(at, end, rows[m]);
        places_[m] = at++ - begin;
      }
      for (Block panel = Panel(side, k); n < width && columns[n] < first_[k + 1]; ++n) {
        const Scalar* column = &panel(0, columns[n] - first_[k]);
        for (int32_t m = top; m < height; ++m) put(m, n, column[places_[m]]);
      }
    }
  }

  static Block Scratch(std::vector<Scalar>& room, int64_t rows, int64_t columns) {
    if (int64_t(room.size()) < rows * columns) room.resize(rows * columns);
    return {room.data(), rows, columns};
  }

  void Invert(int32_t k) {
    Block lower = Panel(lower_, k), upper = Panel(Upper(), k);
    int32_t width = Width(k), below = lower.rows() - width, beside = upper.rows() - width;
    const int32_t *r = lower_.Indices(k) + width, *c = Upper().Indices(k) + width;
    Block known = Scratch(scratch_[0], beside, below), corner = Scratch(scratch_[1], width, width);
    Gather(Upper(), c, beside, r, below, [&](int32_t m, int32_t n, Scalar x) { known(m, n) = x; });
    Gather(lower_, r, below, c, beside, [&](int32_t m, int32_t n, Scalar x) {
      known(n, m) = is_hermitian_ ? Eigen::numext::conj(x) : x;
    });

    // These become -L', and the transpose of -U'.
    Block left = Scratch(scratch_[2], below, width), right = Scratch(scratch_[3], beside, width);
    left = -lower.bottomRows(below), corner.setIdentity();
    auto l = lower.topRows(width), u = upper.topRows(width);
    if (width > 1) {
      if (below) l.template triangularView<Eigen::UnitLower>().template solveInPlace<Eigen::OnTheRight>(left);
      l.template triangularView<Eigen::UnitLower>().solveInPlace(corner);
    }
    if (is_hermitian_) {
      right = left.conjugate(), corner.array().colwise() /= l.diagonal().array();
      if (width > 1) l.adjoint().template triangularView<Eigen::UnitUpper>().solveInPlace(corner);
    } else if (width == 1) {
      corner /= u(0, 0), right = upper.bottomRows(beside) * -corner(0, 0);
    } else {
      right = -upper.bottomRows(beside);
      if (beside) u.template triangularView<Eigen::Lower>().template solveInPlace<Eigen::OnTheRight>(right);
      u.transpose().template triangularView<Eigen::Upper>().solveInPlace(corner);
    }

    upper.bottomRows(beside).noalias() = known * left;
    corner.noalias() += right.transpose() * upper.bottomRows(beside);
    u = corner;
    if (is_hermitian_) return;
    lower.bottomRows(below).noalias() = known.transpose() * right;
    l = corner.transpose();
  }

  bool is_hermitian_;
  Ints supernode_of_, first_{0}, places_;
  Side lower_, upper_;
  typename Triangles<Scalar>::Entries column_;
  std::vector<Scalar> scratch_[4];
};

// The elements of the inverse. An element whose mirror image the factors store costs nothing more.
// Any other element may cost a solve.
template <typename Scalar>
class Inverse {
 public:
  explicit Inverse(Solver<Scalar>& solver) : factors_(solver.AccurateFactors()), tolerance_(solver.tolerance) {
    if (factors_.HasFailed()) return;
    Budget().Require(kCopies * Factors<Scalar>::kEntryBytes * factors_.Entries());
    selected_.emplace(factors_.triangles());
  }

  Scalar At(int32_t row, int32_t column) {
    if (factors_.HasFailed()) return std::numeric_limits<double>::quiet_NaN();
    if (auto found = selected_->At(factors_.Column(row), factors_.Row(column)))
      return *found * factors_.ScaleOf(column, row);
    if (std::exchange(solved_row_, row) != row)
      solved_ = factors_.Solve(Factors<Scalar>::Vector::Unit(factors_.size(), row), true, tolerance_).first;
    return solved_(column);
  }

 private:
  // The panels and the largest dense block take the memory of this many copies of the factors.
  static constexpr double kCopies = 2;

  const Factors<Scalar>& factors_;
  double tolerance_;
  std::optional<SelectedInverse<Scalar>> selected_;
  typename Factors<Scalar>::Dense solved_;
  int32_t solved_row_ = -1;
};

}  // namespace sparse_jit
