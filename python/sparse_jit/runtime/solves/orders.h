// Orders of elimination, and the fill-in that they cause. An order lists the place of each column.
#pragma once

#include <Eigen/OrderingMethods>
#include <Eigen/SparseCore>
#include <algorithm>
#include <numeric>
#include <vector>

#include "metis/dissection.h"
#include "rows.h"

namespace sparse_jit {

// In this matrix, entry n holds n + 1, and its mirror image holds -n - 1.
using Numbered = Eigen::SparseMatrix<int32_t>;

struct Fill {
  double entries = 0, multiplications = 0, rows = 0;  // counts for one triangle

  // Tells whether Eigen's LU is quicker than its Cholesky. The LU does twice the work, but has
  // supernodes.
  bool HasMuchWork() const { return multiplications >= kForEntry * std::max(entries, 1.0) + kForRow * rows; }

  // These are the LU's overhead, in multiplications.
  static constexpr double kForEntry = 50, kForRow = 1000;
};

inline Ints Inverted(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (size_t n = 0; n < permutation.size(); ++n) inverse[permutation[n]] = n;
  return inverse;
}

// Returns the pattern of the matrix plus its transpose and the identity.
inline Numbered Symmetric(Numbered matrix) {
  Numbered diagonal(matrix.rows(), matrix.cols());
  diagonal.setIdentity();
  matrix.coeffs() = 1;
  return matrix + Numbered(matrix.transpose()) + diagonal;
}

// Counts the Cholesky factor of a symmetric pattern in the order `place`. The count stops once it
// exceeds `most` entries.
inline Fill CountFill(const Numbered& symmetric, const Ints& place, double most) {
  int32_t size = place.size();
  Ints at = Inverted(place), parent(size, -1), visitor(size), counts(size, 1);
  Fill fill{double(size), 0, double(size)};
  for (int32_t row = 0; row < size && fill.entries <= most; ++row) {
    visitor[row] = row;
    for (Numbered::InnerIterator it(symmetric, at[row]); it; ++it)
      for (int32_t n = place[it.row()]; n < row && visitor[n] != row; n = parent[n]) {
        if (parent[n] < 0) parent[n] = row;
        visitor[n] = row, fill.multiplications += counts[n]++, ++fill.entries;
      }
  }
  return fill;
}

// Bounds the fill-in of an LU. No choice of pivots fills more than the Cholesky factor of `matrix.T
// @ matrix` (George and Ng). Linking each row's columns to the first of them gives the same factor
// as that product does.
inline Fill BoundFill(const Numbered& matrix, const Ints& place, double most) {
  Ints first(place.size(), -1);
  std::vector<Eigen::Triplet<int32_t>> links;
  for (int32_t column : Inverted(place))
    for (Numbered::InnerIterator it(matrix, column); it; ++it) {
      if (first[it.row()] < 0) first[it.row()] = column;
      links.emplace_back(first[it.row()], column, 1);
    }
  Numbered graph(matrix.rows(), matrix.cols());
  graph.setFromTriplets(links.begin(), links.end());
  return CountFill(graph, place, most);
}

// Eigen hashes a vertex by the sum of its neighbours' numbers, which needs 64 bits.
inline Ints ByMinimumDegree(const Numbered& symmetric) {
  Eigen::SparseMatrix<int8_t, Eigen::ColMajor, int64_t> graph = symmetric.cast<int8_t>();
  Eigen::PermutationMatrix<Eigen::Dynamic, Eigen::Dynamic, int64_t> order;
  Eigen::internal::minimum_degree_ordering(graph, order);
  return Inverted(Ints(order.indices().begin(), order.indices().end()));
}

inline Ints ByNestedDissection(Numbered graph) {
  graph.prune([](int row, int column, int32_t) { return row != column; });
  return Dissection().Places(graph.rows(), graph.outerIndexPtr(), graph.innerIndexPtr());
}

inline Ints ByColumnDegree(const Numbered& matrix) {
  Eigen::PermutationMatrix<Eigen::Dynamic> order;
  Eigen::COLAMDOrdering<int32_t>()(matrix, order);
  return Ints(order.indices().begin(), order.indices().end());
}

// Orders the columns breadth first, from the longest. Entries grow in a column that waits through
// many steps of elimination, as the last columns of a periodic matrix do. In this order, no column
// waits for long.
inline Ints ByDistance(const Numbered& matrix) {
  Numbered transposed = matrix.transpose();
  Ints starts(matrix.cols()), order;
  std::iota(starts.begin(), starts.end(), 0);
  std::stable_sort(starts.begin(), starts.end(), [&](int32_t one, int32_t other) {
    return matrix.col(one).nonZeros() > matrix.col(other).nonZeros();
  });
  std::vector<bool> has_column(matrix.cols()), has_row(matrix.rows());
  auto reach = [&](int32_t column) {
    if (!has_column[column]) has_column[column] = true, order.push_back(column);
  };
  size_t next = 0;
  for (int32_t start : starts)
    for (reach(start); next < order.size(); ++next)
      for (Numbered::InnerIterator down(matrix, order[next]); down; ++down) {
        if (has_row[down.row()]) continue;
        has_row[down.row()] = true;
        for (Numbered::InnerIterator across(transposed, down.row()); across; ++across)
          reach(across.row());
      }
  return Inverted(order);
}

// Returns the same order, except that an unknown whose diagonal is zero waits until elimination has
// filled that in. It waits for a neighbour that no other unknown has waited for, or else for all of
// its neighbours.
inline Ints WithZerosDelayed(const Numbered& symmetric, const Ints& place, const std::vector<bool>& is_zero) {
  enum State : char { kAhead, kWaiting, kFree, kTaken };
  std::vector<State> states(place.size(), kAhead);
  Ints order;
  auto try_zero = [&](int32_t zero) {
    bool has_more = false;
    for (Numbered::InnerIterator it(symmetric, zero); it; ++it) {
      has_more |= !is_zero[it.row()] && states[it.row()] == kAhead;
      if (states[it.row()] != kFree) continue;
      states[it.row()] = kTaken, has_more = false;
      break;
    }
    states[zero] = has_more ? kWaiting : kTaken;
    if (!has_more) order.push_back(zero);
  };
  for (int32_t next : Inverted(place)) {
    if (is_zero[next]) {
      try_zero(next);
      continue;
    }
    states[next] = kFree, order.push_back(next);
    for (Numbered::InnerIterator it(symmetric, next); it; ++it)
      if (states[it.row()] == kWaiting) try_zero(it.row());
  }
  return Inverted(order);
}

// The columns that have one entry left once the rows of earlier such columns are gone. Eliminating
// them changes no other entry, so a triangular matrix is factored exactly and without fill-in.
class Singletons {
 public:
  // Finds the singletons, and takes their rows and columns out of `matrix`.
  Singletons(Numbered& matrix, bool on_diagonal) : has_column_(matrix.cols()) {
    Ints counts(matrix.cols()), waiting;
    for (int32_t column = 0; column < matrix.cols(); ++column)
      if ((counts[column] = matrix.col(column).nonZeros()) == 1) waiting.push_back(column);
    if (waiting.empty()) return;
    Numbered transposed = matrix.transpose();
    std::vector<bool> has_row(matrix.rows());
    for (size_t next = 0; next < waiting.size(); ++next) {
      Numbered::InnerIterator down(matrix, waiting[next]);
      while (down && has_row[down.row()]) ++down;
      if (!down || (on_diagonal && down.row() != down.col())) continue;
      has_row[down.row()] = has_column_[down.col()] = true, columns_.push_back(down.col());
      for (Numbered::InnerIterator across(transposed, down.row()); across; ++across)
        if (--counts[across.row()] == 1) waiting.push_back(across.row());
    }
    matrix.prune([&](int row, int, int32_t) { return !has_row[row]; });
  }

  size_t count() const { return columns_.size(); }

  // Returns an order with the singletons first, and then the other columns as in `place`.
  Ints Before(const Ints& place) const {
    Ints order = columns_;
    for (int32_t column : Inverted(place))
      if (!has_column_[column]) order.push_back(column);
    return Inverted(order);
  }

 private:
  Ints columns_;
  std::vector<bool> has_column_;
};

}  // namespace sparse_jit
