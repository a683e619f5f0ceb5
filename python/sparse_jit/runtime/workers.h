// How many threads a call is worth.
#pragma once

#include "python.h"  // first, as Python asks

#include <algorithm>
#include <cstdint>

#include "cores.h"
#include "spinning.h"

namespace sparse_jit {

// Returns how many threads to use. The planner found work for `useful` threads that are already
// awake. Waking a thread is expensive for Python's own thread. It is cheaper where XLA has moved a
// program to its pool, since that pool has only just stopped working.
template <typename Pool>
int64_t Workers(Pool& pool, int64_t useful) {
  static const int64_t cores = UsableCores();
  constexpr int64_t kCostOfWaking = 4;
  if (useful > 1 && !InQuickSuccession())
    useful = python::KnowsThisThread() ? useful / kCostOfWaking : useful - 1;
  return useful <= 1 ? 1 : std::max<int64_t>(1, std::min({useful, cores, pool.num_threads()}));
}

}  // namespace sparse_jit
