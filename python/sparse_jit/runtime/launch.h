// Running a kernel outside any XLA program.
#pragma once

#include <cstdint>

namespace sparse_jit {

// As `execution/launch.py` packs it. The buffers follow, and then a pair of them for each copy.
struct Launch {
  int64_t key, threads, buffer_count, copy_count;

  struct Slot {
    int64_t address, bytes;  // the first is a place in the list of addresses
  };

  // False if the custom call must do it instead: because that can wake XLA's threads, or has an
  // error to report. `pause_follows` keeps the threads waiting longer for the next launch.
  bool Run(char* const* addresses, bool pause_follows) const;
};

}  // namespace sparse_jit
