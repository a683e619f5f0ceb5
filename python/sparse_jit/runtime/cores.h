// How many cores this process may keep busy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "control_groups.h"

namespace sparse_jit {

// Limits `cores` to the CPU quota of one control group, if it sets one. This reads the files of
// both cgroup versions.
inline int64_t WithinQuota(const std::string& group, int64_t cores) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(group + "/cpu.max") >> quota >> period)) {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::clamp<int64_t>(quota / period, 1, cores) : cores;
}

// Limits `cores` to the quotas of all control groups. A container often sees every core, but has a
// quota of time. Extra spinning threads would use the quota up, and the whole process would then be
// stopped for the rest of each period.
inline int64_t WithinQuotas(int64_t cores, const std::string& root = "") {
  for (const std::string& group : ControlGroups(root)) cores = WithinQuota(group, cores);
  return cores;
}

inline int64_t UsableCores() {
#ifdef __linux__
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return WithinQuotas(CPU_COUNT(&set));
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace sparse_jit
