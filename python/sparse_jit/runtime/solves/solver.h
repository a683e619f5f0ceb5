// Factors that can be trusted. The quickest method is tried first, and whatever it gives is judged
// by its backward error. If that is poor, the matrix is factored again by the next method.
#pragma once

#include <cstring>

#include "cache.h"
#include "factors.h"

namespace sparse_jit {

struct Unstable {
  double error;
};

inline std::atomic<int64_t> analyses{0}, factorizations{0};

template <typename Scalar>
class Solver {
 public:
  using Dense = typename Factors<Scalar>::Dense;
  using Vector = typename Factors<Scalar>::Vector;

  const double tolerance;  // the backward error that is good enough

  // `epsilon` is that of the caller's numbers. The `owner` is as for the cache.
  Solver(Cache& cache, const void* owner, Rows rows, Vector values, bool is_hermitian, double epsilon)
      : tolerance(std::max(16 * std::numeric_limits<double>::epsilon(), epsilon / 256)), cache_(cache),
        owner_(owner), rows_(rows), values_(std::move(values)), is_hermitian_(is_hermitian) {
    if ((factors_ = FactorsIn(cache_.Find(owner_, [&](const Cache::Entry& entry) { return Holds(entry); }))))
      return;
    Keep(Factor(is_hermitian ? Method::kCholesky : ChoosePivots()));
  }

  Dense Solve(const Dense& right, bool transposed) {
    auto solve = [&](const Factors<Scalar>& factors) { return factors.Solve(right, transposed, tolerance); };
    return Best(solve, kPoorSolution * tolerance);
  }

  // For determinants and the inverse, which no refinement improves.
  const Factors<Scalar>& AccurateFactors() {
    auto judge = [](const Factors<Scalar>& factors) { return std::pair(nullptr, factors.Error()); };
    Best(judge, kPoorFactors * tolerance);
    return *factors_;
  }

 private:
  using Shared = std::shared_ptr<const Factors<Scalar>>;

  static constexpr bool kIsComplex = Eigen::NumTraits<Scalar>::IsComplex;
  static constexpr double kPoorSolution = 8, kPoorFactors = 64;  // times the tolerance
  static constexpr double kUnusable = 1e-7;  // a backward error that is reported, and not returned
  static constexpr double kAnalysisBytes = 96;  // for each entry of the matrix

  static Shared FactorsIn(const Cache::Entry& entry) {
    return std::static_pointer_cast<const Factors<Scalar>>(entry.factors);
  }

  bool Holds(const Cache::Entry& entry) const {
    return entry.factors && entry.is_complex == kIsComplex &&
           (entry.analysis->method == Method::kCholesky) == is_hermitian_ && entry.analysis->IsOf(rows_) &&
           !std::memcmp(FactorsIn(entry)->values.data(), values_.data(), values_.size() * sizeof(Scalar));
  }

  // `attempt` gives a result and its backward error.
  template <typename Attempt>
  auto Best(Attempt attempt, double poor) {
    auto best = attempt(*factors_);
    Method method = factors_->last_tried;
    if (best.second <= poor || is_hermitian_ || values_.hasNaN()) return std::move(best.first);
    std::optional<TooMuchFill> refusal;
    while (best.second > poor && method != Method::kBanded) {
      try {
        Shared other = Factor(method = Method(int(method) + 1));
        // Growth can cancel a pivot exactly, so one zero is no proof that the matrix is singular.
        if (other->HasFailed() && factors_->HasFailed()) method = Method::kBanded;
        auto found = attempt(*other);
        if (found.second < best.second || (factors_->HasFailed() && !other->HasFailed()))
          best = std::move(found), Keep(other);
      } catch (TooMuchFill fill) {
        refusal = fill;
      }
    }
    bool is_unusable = best.second > std::max(kUnusable, poor) && !factors_->HasFailed();
    if (is_unusable && refusal) throw *refusal;
    if (is_unusable && std::isfinite(best.second)) throw Unstable{best.second};  // else it overflows
    factors_->last_tried = method;
    return std::move(best.first);
  }

  const Scales& Scaling() {
    if (scales_) return *scales_;
    if (is_hermitian_ || !values_.allFinite()) return scales_.emplace(rows_.size);
    return scales_.emplace(rows_, values_.unaryExpr([](Scalar value) { return Size(value); }));
  }

  // The diagonal, if nearly all of it will do. An order for both axes then gives far less fill.
  Method ChoosePivots() {
    if (!values_.allFinite()) return Method::kPartial;  // no backward error could be measured
    const Eigen::ArrayXd& scales = Scaling().columns;
    Eigen::ArrayXd largest = Eigen::ArrayXd::Zero(rows_.size), diagonal = largest;
    rows_.ForEach([&](int32_t row, int32_t column, int32_t e) {
      double size = Size(values_[e]) * scales[column];
      largest[row] = std::max(largest[row], size), diagonal[row] += row == column ? size : 0;
    });
    int64_t weak = (diagonal <= kDiagonalThreshold * largest).count();
    return weak * 20 <= rows_.size ? Method::kDiagonal : Method::kPartial;
  }

  std::shared_ptr<const Analysis> Analysed(Method method) {
    auto has_pattern = [&](const Cache::Entry& entry) {
      return entry.analysis->method == method && entry.analysis->IsOf(rows_);
    };
    if (auto found = cache_.Find(owner_, has_pattern).analysis) return found;
    Budget budget;
    budget.Require(kAnalysisBytes * rows_.count());
    double pair_bytes = 2 * Factors<Scalar>::kEntryBytes;  // an entry of L and one of U
    double most = budget.Available(pair_bytes * rows_.size * rows_.size) / pair_bytes;
    auto analysis = std::make_shared<Analysis>(rows_, method, most);
    ++analyses;
    // The count of a larger fill was cut short, so it cannot size any factors.
    if (analysis->fill.entries > most) budget.Require(pair_bytes * analysis->fill.entries);
    return analysis;
  }

  Shared Factor(Method method) {
    try {
      auto analysis = Analysed(method);
      cache_.MakeRoom();
      auto factors = std::make_shared<Factors<Scalar>>(analysis, values_, Scaling());
      ++factorizations;
      return factors;
    } catch (TooMuchFill fill) {
      if (!cache_.DropFactors()) throw;
    }
    return Factor(method);
  }

  void Keep(Shared factors) {
    double bytes = factors->Entries() * Factors<Scalar>::kEntryBytes;
    cache_.Add({factors->analysis, factors, kIsComplex, bytes, owner_}, factors_.get());
    factors_ = std::move(factors);
  }

  Cache& cache_;
  const void* owner_;
  Rows rows_;
  Vector values_;
  bool is_hermitian_;
  std::optional<Scales> scales_;
  Shared factors_;
};

}  // namespace sparse_jit
