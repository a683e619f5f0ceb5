// The memory that one factorisation may take. The fill-in depends on the pivots, so no estimate
// bounds it. The memory is therefore counted while the factors grow.
#pragma once

#include <Eigen/SparseLU>
#include <complex>
#include <utility>

#include "../memory_limits.h"

namespace sparse_jit {

struct TooMuchFill {
  double needed, allowed;  // in bytes
};

// Eigen's LU takes its memory from the latest `Budget` that its thread has made.
class Budget {
 public:
  Budget() : outer_(std::exchange(current_, this)) {}
  Budget(const Budget&) = delete;
  ~Budget() { current_ = outer_; }

  static Budget& Current() { return *current_; }

  // Returns how many bytes may still be taken, up to `wanted`.
  double Available(double wanted) {
    if (taken_ + wanted > allowed_ && !std::exchange(is_measured_, true)) {
      Memory memory = MeasureMemory();
      allowed_ = std::min({memory.limit / 2, taken_ + memory.free - kReserve, kMost});
      allowed_ = std::max(allowed_, taken_);
    }
    return std::min(wanted, allowed_ - taken_);
  }

  void Require(double bytes) {
    if (Available(bytes) < bytes) throw TooMuchFill{taken_ + bytes, allowed_};
  }

  void Take(double bytes) { Require(bytes), taken_ += bytes; }

 private:
  // With this limit, 32 bits can number the entries.
  static constexpr double kMost = 12.0 * (1 << 30);
  // OpenBLAS ends the process if it cannot allocate its buffers, so this much is left free.
  static constexpr double kReserve = 96 << 20;
  // Measuring the memory takes as long as computing a factor of this size.
  static constexpr double kUnmeasured = 4 << 20;

  static inline thread_local Budget* current_ = nullptr;
  Budget* outer_;
  double taken_ = 0, allowed_ = kUnmeasured;
  bool is_measured_ = false;
};

// Gives one of the factors' arrays its first `length`, or grows it. If that throws, the array stays
// intact.
template <typename Vector>
Eigen::Index Grow(Vector& array, Eigen::Index& length, bool keeps_length) {
  constexpr double kBytes = sizeof(typename Vector::Scalar), kLeastGrowth = 1.0 / 16;
  Budget& budget = Budget::Current();
  if (!keeps_length) {
    // Take at most a quarter of what is left, since the other arrays will grow too.
    double growth = budget.Available(2 * kBytes * length) / 4 / kBytes;
    length += 1 + Eigen::Index(std::max(growth, kLeastGrowth * length));
  }
  budget.Take(kBytes * (length - array.size()));
  array.conservativeResize(length);
  return 0;
}

}  // namespace sparse_jit

// This replaces Eigen's `expand`, which frees an array before it allocates the larger one, and
// frees the array again if that allocation fails.
#define SPARSE_JIT_GROW(Scalar, Element)                                                     \
  template <>                                                                                \
  template <>                                                                                \
  inline Eigen::Index Eigen::internal::SparseLUImpl<Scalar, int32_t>::expand(                \
      Eigen::Vector<Element, Eigen::Dynamic>& array, Eigen::Index& length, Eigen::Index,     \
      Eigen::Index keeps_length, Eigen::Index& expansions) {                                 \
    return sparse_jit::Grow(array, length, keeps_length || expansions == 0);                 \
  }

SPARSE_JIT_GROW(double, double)
SPARSE_JIT_GROW(double, int32_t)
SPARSE_JIT_GROW(std::complex<double>, std::complex<double>)
SPARSE_JIT_GROW(std::complex<double>, int32_t)
