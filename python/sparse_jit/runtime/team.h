// The threads that work on a list of entries.
#pragma once

#include "workers.h"  // first, as Python asks

#include "exports.h"
#include "indices/compress.h"
#include "tasks.h"

namespace sparse_jit {

// As many of XLA's threads as the given number of entries can keep busy.
struct Team {
  ffi::ThreadPool& pool;
  int64_t size;

  Team(ffi::ThreadPool& pool, int64_t entries) : pool(pool), size(Workers(pool, entries >> 13)) {}

  template <typename Task>
  void Run(int64_t count, Task task) const {
    RunTasks(pool, count, size, [&] { return task; });
  }
};

template <typename Share>
bool InSharesOn(ffi::ThreadPool& pool, int64_t count, Share share) {
  return InShares(Team(pool, count), count, share);
}

}  // namespace sparse_jit
