// How much memory this process may have, by its machine, its container and its own limits.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <limits>

#include "control_groups.h"

namespace sparse_jit {

struct Memory {
  double limit, free;  // in bytes

  void Restrict(double other_limit, double used) {
    limit = std::min(limit, other_limit), free = std::min(free, other_limit - used);
  }
};

// Returns the number after `name` in a file of names and numbers, or the file's first number if
// `name` is empty.
inline double NumberIn(const std::string& path, const std::string& name, double otherwise) {
  std::ifstream file(path);
  for (std::string word; !name.empty() && file >> word && word != name;)
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  double number;
  return file >> number ? number : otherwise;
}

// Tests pass the `root` of a file system that they have made.
inline Memory MeasureMemory(const std::string& root = "") {
  constexpr double kNone = std::numeric_limits<double>::infinity(), kKilobyte = 1024;
  Memory memory{double(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE),
                NumberIn(root + "/proc/meminfo", "MemAvailable:", kNone) * kKilobyte};
  memory.Restrict(memory.limit, 0);
  for (auto [resource, name] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}})
    if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
      memory.Restrict(limit.rlim_cur, NumberIn(root + "/proc/self/status", name, 0) * kKilobyte);
  struct Names {
    const char *limit, *used, *prefix;
  };
  for (const std::string& group : ControlGroups(root))
    for (Names names : {Names{"/memory.max", "/memory.current", ""},
                        Names{"/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"}}) {
      double limit = NumberIn(group + names.limit, "", kNone);
      if (limit == kNone) continue;
      // Cached files count as used, but the system drops them when memory is needed.
      double used = NumberIn(group + names.used, "", 0);
      for (std::string cached : {"active_file", "inactive_file"})
        used -= NumberIn(group + "/memory.stat", names.prefix + cached, 0);
      memory.Restrict(limit, std::max(used, 0.0));
    }
  return memory;
}

}  // namespace sparse_jit
