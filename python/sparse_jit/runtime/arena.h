// Scratch memory for kernels, kept by each thread from call to call.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sparse_jit {

// Asks for huge pages. A large buffer comes fresh from the system, and faulting it in 4 kB at a
// time takes longer than the kernel that fills it. NumPy gives the same hint.
inline void PreferHugePages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t begin = (uintptr_t(memory) + kHugePage - 1) / kHugePage * kHugePage;
  uintptr_t end = (uintptr_t(memory) + bytes) / kHugePage * kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

inline void RecordPeak(std::atomic<int64_t>& peak, int64_t now) {
  for (int64_t old = peak; now > old && !peak.compare_exchange_weak(old, now);) {}
}

inline std::atomic<int64_t> arena_bytes{0}, arena_peak_bytes{0};

class Arena {
 public:
  static Arena& OfThisThread() {
    thread_local Arena arena;
    return arena;
  }

  ~Arena() { Release(); }

  // Returns null if the memory cannot be allocated.
  void* Reserve(int64_t bytes) {
    if (bytes > size_ || memory_ == nullptr) {
      Release();
      int64_t rounded = (bytes / kAlignment + 1) * kAlignment;
      memory_ = std::aligned_alloc(kAlignment, rounded);
      size_ = memory_ ? rounded : 0;
      PreferHugePages(memory_, size_);
      RecordPeak(arena_peak_bytes, arena_bytes += size_);
    }
    return memory_;
  }

  void Trim() {
    if (size_ > kMostKept) Release();
  }

 private:
  static constexpr int64_t kAlignment = 64, kMostKept = 16 << 20;

  void Release() {
    std::free(memory_);
    arena_bytes -= size_;
    memory_ = nullptr;
    size_ = 0;
  }

  void* memory_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace sparse_jit
