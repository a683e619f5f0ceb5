// Running a kernel outside any XLA program.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace sparse_jit {

// As `execution/launch.py` packs it. The buffers follow, and then a pair of them for each copy.
struct Launch {
  int64_t key, threads, buffer_count, copy_count;

  struct Slot {
    int64_t address, bytes;  // the first is a place in the list of addresses
  };

  // False if the custom call must do it instead: because that can wake XLA's threads, or has an
  // error to report. This thread does the `errand`, if there is one, while the others start.
  bool Run(char* const* addresses, const std::function<void()>& errand) const;
};

// Lasts while this thread has XLA dispatch a lone kernel. That can take longer than helpers wait
// between calls, and must not count as a pause, or no later call would find them waiting.
class LoneDispatch {
 public:
  LoneDispatch();
  ~LoneDispatch();

 private:
  std::chrono::steady_clock::time_point start_;
};

}  // namespace sparse_jit
