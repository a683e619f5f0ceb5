// One handle of MKL's PARDISO: its analysis of a pattern, with room for several factorisations.
#pragma once

#include <Eigen/SparseCore>
#include <bitset>
#include <mutex>
#include <numeric>

#include "../../cores.h"
#include "../budget.h"
#include "../rows.h"

namespace sparse_jit {

// `__init__.py` sets these routines, in this order.
inline struct PardisoRoutines {
  void (*run)(void*, const int*, const int*, const int*, const int*, const int*, const void*, const int*,
              const int*, int*, const int*, int*, const int*, void*, void*, int*);
  int (*get_threads)();
  int (*set_threads)(int);
  void (*set_spin_milliseconds)(int);
} pardiso_routines;

// PARDISO reads our compressed columns as rows, so it works on the transpose of the given matrix.
class Pardiso {
 public:
  template <typename Scalar>
  Pardiso(const Eigen::SparseMatrix<Scalar>& matrix, Symmetry symmetry, bool is_ordered)
      : size_(matrix.rows()), is_triangle_(symmetry != Symmetry::kNone), starts_(1) {
    // These are PARDISO's numbers for the kinds of matrices, in the order of `Symmetry`.
    constexpr int kReal[] = {11, 0, -2, 2}, kComplex[] = {13, 6, -4, 4};
    kind_ = (Eigen::NumTraits<Scalar>::IsComplex ? kComplex : kReal)[int(symmetry)];
    const int32_t *starts = matrix.outerIndexPtr(), *rows = matrix.innerIndexPtr();
    for (int32_t j = 0; j < size_; ++j) {
      int32_t e = is_triangle_ ? std::lower_bound(rows + starts[j], rows + starts[j + 1], j) - rows : starts[j];
      if (is_triangle_ && (e == starts[j + 1] || rows[e] != j)) columns_.push_back(j), sources_.push_back(-1);
      for (; e < starts[j + 1]; ++e) columns_.push_back(rows[e]), sources_.push_back(e);
      starts_.push_back(columns_.size());
    }
    options_[kNoDefaults] = options_[kZeroBased] = 1, options_[kOrder] = kMetis;
    options_[kPerturbation] = kPerturbationDigits, options_[kEntries] = -1;
    options_[kMatching] = symmetry != Symmetry::kMayBePositive && !is_ordered, options_[kTwoByTwoPivots] = 1;
    if ((options_[kIsOrdered] = is_ordered)) order_.resize(size_), std::iota(order_.begin(), order_.end(), 0);
  }

  Pardiso(const Pardiso&) = delete;
  ~Pardiso() { Run(kReleaseAll, 0, nullptr); }

  // Returns the matrix's values in the order in which PARDISO takes them.
  template <typename Scalar>
  std::vector<Scalar> ValuesOf(const Eigen::SparseMatrix<Scalar>& matrix) const {
    std::vector<Scalar> values(sources_.size());
    for (size_t e = 0; e < values.size(); ++e) values[e] = sources_[e] < 0 ? 0 : matrix.valuePtr()[sources_[e]];
    return values;
  }

  struct Factored {
    int slot = -1;  // -1 if the factorisation failed
    double entries = 0;
    bool is_perturbed = false;
  };

  // Factors the values into a free slot. The first call also runs the analysis on its values.
  Factored Factor(const void* values) {
    std::lock_guard lock(mutex_);
    if (!is_analysed_ && !(is_analysed_ = Run(kAnalyse, 0, values))) return {};
    if (!kilobytes_) kilobytes_ = double(options_[kKeptKilobytes]) + options_[kFactorKilobytes];
    if (Budget().Available(1024 * kilobytes_) < 1024 * kilobytes_) return {};
    for (int slot = 0; slot < kSlots; ++slot) {
      if (is_taken_[slot]) continue;
      if (!Run(kFactor, slot, values)) return Run(kRelease, slot, nullptr), Factored();
      is_taken_[slot] = true;
      return {slot, double(uint32_t(options_[kEntries])), options_[kPerturbed] > 0};
    }
    return {};
  }

  bool Solve(int slot, const void* values, const void* right, void* solution, int count, bool transposed) {
    std::lock_guard lock(mutex_);
    options_[kTransposed] = transposed && !is_triangle_ ? 2 : 0;
    bool is_done = Run(kSolve, slot, values, count, const_cast<void*>(right), solution);
    options_[kTransposed] = 0;
    return is_done;
  }

  void Release(int slot) {
    std::lock_guard lock(mutex_);
    Run(kRelease, slot, nullptr), is_taken_[slot] = false;
  }

 private:
  enum Phase { kReleaseAll = -1, kRelease = 0, kAnalyse = 11, kFactor = 22, kSolve = 33 };
  // Indices into PARDISO's array `iparm`.
  enum Option {
    kNoDefaults = 0, kOrder = 1, kIsOrdered = 4, kPerturbation = 9, kTransposed = 11, kMatching = 12, kPerturbed = 13,
    kKeptKilobytes = 15, kFactorKilobytes = 16, kEntries = 17, kTwoByTwoPivots = 20, kZeroBased = 34,
  };
  static constexpr int kSlots = 24;  // more factorisations than the cache keeps
  static constexpr int kMetis = 2;
  // A pivot is at least 1e-10. That leaves a singular matrix a backward error that is noticed.
  static constexpr int kPerturbationDigits = 10;

  bool Run(int phase, int slot, const void* values, int count = 1, void* right = nullptr, void* solution = nullptr) {
    static const int cores = UsableCores();
    const PardisoRoutines& mkl = pardiso_routines;
    int before = mkl.set_threads(std::min(cores, mkl.get_threads()));
    // Otherwise MKL's threads would spin for 200 ms, and take the cores from XLA's threads.
    mkl.set_spin_milliseconds(1);
    int slots = kSlots, number = slot + 1, messages = 0, error = 0;
    mkl.run(handle_, &slots, &number, &kind_, &phase, &size_, values, starts_.data(), columns_.data(), order_.data(),
            &count, options_, &messages, right, solution, &error);
    mkl.set_threads(before);
    return error == 0;
  }

  int size_, kind_;
  bool is_triangle_, is_analysed_ = false;
  // A triangle needs its whole diagonal. An entry that is added for that has the source -1.
  Ints starts_, columns_, sources_;
  Ints order_;
  void* handle_[64] = {};
  int options_[64] = {};
  double kilobytes_ = 0;
  std::bitset<kSlots> is_taken_;
  std::mutex mutex_;
};

}  // namespace sparse_jit
