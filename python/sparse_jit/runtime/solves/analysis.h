// What a factorisation needs to know of a pattern: an order that keeps the fill low, and its size.
#pragma once

#include <Eigen/OrderingMethods>
#include <Eigen/SparseCore>
#include <mutex>
#include <numeric>
#include <vector>

namespace sparse_jit {

using Ints = std::vector<int32_t>;
using Numbered = Eigen::SparseMatrix<int32_t>;  // entry n holds n + 1, and its mirror image -n - 1

// METIS_NodeND, once `__init__.py` has found it.
inline int (*nested_dissection)(int*, int*, int*, int*, int*, int*, int*) = nullptr;

enum class Method {
  kCholesky,  // of the lower triangle
  kDiagonal,  // LU, with pivots from the diagonal where they are large enough
  kPartial,   // LU, with the largest pivots
};

struct Fill {
  double entries = 0, multiplications = 0;  // of one triangle
};

// Of the Cholesky factor of a symmetric pattern in that order. It stops counting beyond `most`.
inline Fill CountFill(const Numbered& symmetric, const Ints& place, double most) {
  int32_t size = place.size();
  Ints at(size), parent(size, -1), visitor(size), counts(size, 1);
  for (int32_t n = 0; n < size; ++n) at[place[n]] = n;
  Fill fill{double(size), 0};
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

inline Ints ByMinimumDegree(const Numbered& symmetric) {
  Eigen::PermutationMatrix<Eigen::Dynamic> order;
  Numbered graph = symmetric;
  Eigen::internal::minimum_degree_ordering(graph, order);
  Ints place(order.size());
  for (int32_t n = 0; n < order.size(); ++n) place[order.indices()[n]] = n;
  return place;
}

inline Ints ByNestedDissection(Numbered graph) {
  static std::mutex mutex;  // METIS has global state
  std::lock_guard lock(mutex);
  graph.prune([](int row, int column, int32_t) { return row != column; });
  int size = graph.rows();
  Ints at(size), place(size);
  int status = nested_dissection(&size, graph.outerIndexPtr(), graph.innerIndexPtr(), nullptr,
                                 nullptr, at.data(), place.data());
  if (status != 1) throw std::bad_alloc();
  return place;
}

struct Analysis {
  Ints positions, columns;  // as they were given
  Method method;
  Ints row_place, column_place;
  Numbered reordered;
  Fill fill;

  // `most` entries fit in memory.
  Analysis(Ints given_positions, Ints given_columns, Method method, double most)
      : positions(std::move(given_positions)), columns(std::move(given_columns)), method(method) {
    row_place.resize(size());
    std::iota(row_place.begin(), row_place.end(), 0);
    column_place = row_place;
    Numbered given = Reordered();
    if (method == Method::kPartial) OrderColumns(given, most);
    else OrderBoth(given, most);
    reordered = Reordered();
  }

  int32_t size() const { return positions.size() - 1; }

 private:
  // Dissecting takes ten times as long, which only so costly a factorisation repays.
  static constexpr double kDissectedWork = 150;  // multiplications for each entry of the factor

  Numbered Reordered() const {
    std::vector<Eigen::Triplet<int32_t>> entries;
    for (int32_t row = 0; row < size(); ++row)
      for (int32_t e = positions[row]; e < positions[row + 1]; ++e) {
        entries.emplace_back(row_place[row], column_place[columns[e]], e + 1);
        if (method == Method::kCholesky && columns[e] != row)
          entries.emplace_back(row_place[columns[e]], column_place[row], -e - 1);
      }
    Numbered matrix(size(), size());
    matrix.setFromTriplets(entries.begin(), entries.end(), [](int32_t one, int32_t) { return one; });
    return matrix;
  }

  static Numbered Symmetric(Numbered matrix) {
    Numbered diagonal(matrix.rows(), matrix.cols());
    diagonal.setIdentity();
    matrix.coeffs() = 1;
    return matrix + Numbered(matrix.transpose()) + diagonal;
  }

  void OrderBoth(const Numbered& given, double most) {
    Numbered symmetric = Symmetric(given);
    fill = CountFill(symmetric, row_place = ByMinimumDegree(symmetric), most);
    if (fill.multiplications > kDissectedWork * fill.entries || fill.entries > most) {
      Ints dissected = ByNestedDissection(symmetric);
      Fill other = CountFill(symmetric, dissected, most);
      if (other.entries < fill.entries) fill = other, row_place = dissected;
    }
    column_place = row_place;
  }

  // Its fill depends on the pivots. That of the pattern made symmetric stands for it.
  void OrderColumns(Numbered& given, double most) {
    if (double(size()) * size() > most) {
      Numbered symmetric = Symmetric(given);
      fill = CountFill(symmetric, ByMinimumDegree(symmetric), most);
    }
    Eigen::PermutationMatrix<Eigen::Dynamic> order;
    Eigen::COLAMDOrdering<int32_t>()(given, order);
    column_place.assign(order.indices().begin(), order.indices().end());
  }
};

}  // namespace sparse_jit
