// Running a kernel outside any XLA program.
#pragma once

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

}  // namespace sparse_jit
