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

// What the factors are for. Factors that serve one purpose serve the earlier purposes too.
enum class Purpose { kSolvingByPardiso, kReading, kReadingInGivenOrder };

struct Request {
  Purpose purpose;
  bool is_hermitian;  // The matrix is also positive definite. Only its lower triangle is given.
  double epsilon;     // the machine epsilon of the caller's type
  const void* owner;  // as in `Cache::Entry`
  bool keeps_factors;
};

template <typename Scalar>
class Solver {
 public:
  using Dense = typename Factors<Scalar>::Dense;
  using Vector = typename Factors<Scalar>::Vector;

  const double tolerance;  // the backward error that is good enough

  // `given` is an expression for the values, which are copied only if they are new.
  template <typename Given>
  Solver(Cache& cache, Rows rows, const Given& given, Request request)
      : tolerance(std::max(kLeastTolerance, request.epsilon / 256)), cache_(cache), rows_(rows), request_(request) {
    auto holds = [&](const Cache::Entry& entry) {
      return Suits(entry) && AreSame(*FactorsIn(entry)->values, given) && entry.analysis->IsOf(rows_);
    };
    if (request.keeps_factors) factors_ = FactorsIn(cache_.Find(request.owner, holds));
    values_ = factors_ ? factors_->values : std::make_shared<const Vector>(given);
    if (factors_) return;
    bool by_pardiso = request.purpose == Purpose::kSolvingByPardiso && values_->allFinite();
    Keep(Factor(by_pardiso ? OfPardiso() : FirstOfEigen()));
  }

  Dense Solve(const Dense& right, bool transposed) {
    if (IsPardiso(factors_->analysis->method)) {
      // Replaced pivots may hide that the matrix is singular, from all but the strictest test.
      double wanted = factors_->IsPerturbed() ? kLeastTolerance : tolerance;
      auto [solution, error] = factors_->Solve(right, transposed, wanted);
      if (error <= kPoorByPardiso * wanted) return std::move(solution);
      Keep(Factor(FirstOfEigen()));
    }
    auto solve = [&](const Factors<Scalar>& factors) { return factors.Solve(right, transposed, tolerance); };
    return Best(solve, kPoorSolution * tolerance);
  }

  // Returns factors that are accurate enough for determinants and the inverse, which no refinement
  // improves.
  const Factors<Scalar>& AccurateFactors() {
    auto judge = [](const Factors<Scalar>& factors) { return std::pair(nullptr, factors.Error()); };
    Best(judge, kPoorFactors * tolerance);
    return *factors_;
  }

 private:
  using Shared = std::shared_ptr<const Factors<Scalar>>;

  static constexpr bool kIsComplex = Eigen::NumTraits<Scalar>::IsComplex;
  // These are multiples of the tolerance.
  static constexpr double kPoorByPardiso = 2, kPoorSolution = 8, kPoorFactors = 64;
  // A larger backward error is reported, and the result is not returned.
  static constexpr double kUnusable = 1e-7;
  static constexpr double kAnalysisBytes = 96;  // bytes for each entry of the matrix

  static Shared FactorsIn(const Cache::Entry& entry) {
    return std::static_pointer_cast<const Factors<Scalar>>(entry.factors);
  }

  bool Suits(const Cache::Entry& entry) const {
    Method method = entry.analysis->method;
    Purpose serves = IsPardiso(method) ? Purpose::kSolvingByPardiso
                     : method == Method::kGivenCholesky ? Purpose::kReadingInGivenOrder : Purpose::kReading;
    return entry.factors && entry.is_complex == kIsComplex && IsCholesky(method) == request_.is_hermitian &&
           serves >= request_.purpose;
  }

  template <typename Given>
  static bool AreSame(const Vector& kept, const Given& given) {
    if (kept.size() != given.size()) return false;
    for (Eigen::Index e = 0; e < kept.size(); ++e)
      if (Scalar value = given(e); std::memcmp(&kept[e], &value, sizeof value)) return false;
    return true;
  }

  // Tries slower methods while the backward error exceeds `poor`, and returns the best result.
  // `attempt` gives a result and its backward error.
  template <typename Attempt>
  auto Best(Attempt attempt, double poor) -> decltype(attempt(*Shared()).first) {
    auto best = attempt(*factors_);
    Method method = factors_->last_tried;
    if (best.second <= poor || request_.is_hermitian || values_->hasNaN()) return std::move(best.first);
    // A saddle point's pivots may be so small that its factors are no evidence against a later
    // pivot of zero.
    if (method == Method::kSaddle) return Keep(Factor(Method::kPartial)), Best(attempt, poor);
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
    // An error that is not finite means that the solution overflows.
    if (is_unusable && std::isfinite(best.second)) throw Unstable{best.second};
    factors_->last_tried = method;
    return std::move(best.first);
  }

  Symmetry symmetry() {
    if (!symmetry_) symmetry_ = request_.is_hermitian ? Symmetry::kMayBePositive : SymmetryOf(rows_, values_->data());
    return *symmetry_;
  }

  const Scales& Balanced() {
    if (scales_) return *scales_;
    if (!values_->allFinite()) return scales_.emplace(rows_.size);
    return scales_.emplace(rows_, values_->unaryExpr([](Scalar value) { return Size(value); }));
  }

  Scales ScalingFor(Method method) {
    if (method > Method::kDiagonal || symmetry() == Symmetry::kNone) return Balanced();
    if (symmetry() != Symmetry::kMayBePositive)
      return method == Method::kDiagonal ? Balanced() : Scales::Symmetric(Balanced().rows * Balanced().columns);
    Eigen::ArrayXd diagonal(rows_.size);
    rows_.ForEach([&](int32_t row, int32_t column, int32_t e) {
      if (row == column) diagonal[row] = Size((*values_)[e]);
    });
    return Scales::Symmetric(diagonal.inverse());
  }

  // Chooses the first of Eigen's methods to try. Pivots come from the diagonal if they can, since
  // one order for both axes gives far less fill-in.
  Method FirstOfEigen() {
    if (request_.is_hermitian)
      return request_.purpose == Purpose::kReadingInGivenOrder ? Method::kGivenCholesky : Method::kCholesky;
    // With values that are not finite, no backward error could be measured.
    if (!values_->allFinite()) return Method::kPartial;
    if (symmetry() == Symmetry::kMayBePositive) return Method::kDiagonal;
    const Eigen::ArrayXd& scales = Balanced().columns;
    Eigen::ArrayXd largest = Eigen::ArrayXd::Zero(rows_.size), diagonal = largest;
    rows_.ForEach([&](int32_t row, int32_t column, int32_t e) {
      double size = Size((*values_)[e]) * scales[column];
      largest[row] = std::max(largest[row], size), diagonal[row] += row == column ? size : 0;
    });
    if (AreFew((diagonal <= kDiagonalThreshold * largest).count())) return Method::kDiagonal;
    if (symmetry() == Symmetry::kNone) return Method::kPartial;
    auto is_zero = (diagonal <= kSaddleThreshold * largest).eval(), stays_zero = is_zero;
    rows_.ForEach([&](int32_t row, int32_t column, int32_t) { stays_zero[row] &= is_zero[column]; });
    is_zero_.assign(is_zero.begin(), is_zero.end());
    return 2 * is_zero.count() <= rows_.size && AreFew(stays_zero.count()) ? Method::kSaddle : Method::kPartial;
  }

  Method OfPardiso() {
    if (request_.is_hermitian) return Method::kPardisoCholesky;
    bool is_saddle = symmetry() != Symmetry::kNone && FirstOfEigen() == Method::kSaddle;
    return is_saddle ? Method::kPardisoSaddle : Method::kPardiso;
  }

  bool AreFew(int64_t rows) const { return rows * 20 <= rows_.size; }

  std::shared_ptr<const Analysis> Analysed(Method method) {
    auto has_pattern = [&](const Cache::Entry& entry) {
      return entry.analysis->method == method && entry.analysis->IsOf(rows_);
    };
    if (auto found = cache_.Find(request_.owner, has_pattern).analysis) return found;
    Budget budget;
    budget.Require(kAnalysisBytes * rows_.count());
    double pair_bytes = 2 * Factors<Scalar>::kEntryBytes;  // an entry of L and one of U
    double most = budget.Available(pair_bytes * rows_.size * rows_.size) / pair_bytes;
    auto analysis = std::make_shared<Analysis>(rows_, method, most, is_zero_);
    ++analyses;
    // A count beyond `most` was cut short, so it cannot be used to size any factors.
    if (analysis->fill.entries > most) budget.Require(pair_bytes * analysis->fill.entries);
    cache_.Add({analysis, nullptr, kIsComplex, 0, request_.owner}, nullptr);
    return analysis;
  }

  Shared Factor(Method method) {
    try {
      auto analysis = Analysed(method);
      if (request_.keeps_factors) cache_.MakeRoom();
      auto factors = std::make_shared<Factors<Scalar>>(analysis, values_, symmetry(), [&] { return ScalingFor(method); });
      ++factorizations;
      return factors;
    } catch (TooMuchFill fill) {
      if (!cache_.DropFactors()) throw;
    }
    return Factor(method);
  }

  void Keep(Shared factors) {
    double bytes = factors->Entries() * Factors<Scalar>::kEntryBytes;
    if (request_.keeps_factors) cache_.Add({factors->analysis, factors, kIsComplex, bytes, request_.owner}, factors_.get());
    factors_ = std::move(factors);
  }

  Cache& cache_;
  Rows rows_;
  Request request_;
  std::shared_ptr<const Vector> values_;
  std::optional<Symmetry> symmetry_;
  std::optional<Scales> scales_;
  std::vector<bool> is_zero_;  // for a saddle point, whether each row's diagonal is zero
  Shared factors_;
};

}  // namespace sparse_jit
