// Keeping helper threads at hand from one call to the next.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace sparse_jit {

class TaskQueue;
using Clock = std::chrono::steady_clock;

// How long to expect another call. The longer a kernel ran, the more it has emptied the caches, and
// the later its caller is back.
struct Patience {
  int32_t least_us, most_us;

  Clock::time_point AfterWorkSince(Clock::time_point start) const {
    using std::chrono::microseconds;
    Clock::time_point now = Clock::now();
    return now + std::clamp<Clock::duration>((now - start) / 2, microseconds(least_us),
                                             microseconds(most_us));
  }
};

inline constexpr Patience kWithinProgram{15, 15}, kBetweenCalls{150, 150};
inline constexpr Patience kBetweenLoneKernels{150, 400}, kThroughDispatch{400, 600};

template <typename Condition>
void SpinWhile(Condition holds) {
  constexpr int kSpinsBeforeYield = 1 << 14;
  for (int spins = 0; holds(); ++spins)
    if (spins > kSpinsBeforeYield) std::this_thread::yield();
}

// Waking a pool thread takes as long as a small kernel does. So where calls come in quick
// succession, as in a solver, a helper waits a moment for the next before it goes back to the pool.
class alignas(64) Mailbox {
 public:
  static constexpr int64_t kCount = 1024;

  struct Job {
    void (*drain)(const Job&, int64_t worker);
    TaskQueue* queue;
    const void* make_worker;
    Patience patience;  // for the next

    // Returns until when to wait.
    Clock::time_point Run(int64_t worker) const {
      Clock::time_point start = Clock::now();
      drain(*this, worker);
      return patience.AfterWorkSince(start);
    }
  };

  static Mailbox& Of(int64_t worker) {
    static Mailbox boxes[kCount];
    return boxes[worker % kCount];
  }

  // Takes the job only if a helper is waiting. It must then live until it is recalled.
  bool Post(const Job& job) {
    uintptr_t waiting = kWaiting;
    return state_.compare_exchange_strong(waiting, uintptr_t(&job));
  }

  // Takes it back, or waits for the helper that has begun it. Were it left to a late helper, the
  // next call would wake another thread, whose spinning in the pool keeps that helper late.
  void Recall(const Job& job) {
    uintptr_t posted = uintptr_t(&job);
    if (state_.load() == posted && state_.compare_exchange_strong(posted, kWaiting)) return;
    SpinWhile([&] { return state_.load() == uintptr_t(&job) + kBegun; });
  }

  bool HasHelper() const { return state_.load() == kWaiting; }

  void Linger(int64_t worker, Clock::time_point end) {
    uintptr_t state = kVacant;
    if (!state_.compare_exchange_strong(state, kWaiting)) return;
    while (true) {
      if ((state = state_.load()) == kWaiting) {
        if (Clock::now() > end && state_.compare_exchange_strong(state, kVacant)) return;
        std::this_thread::yield();  // XLA may have work of its own for this core
      } else if (state_.compare_exchange_strong(state, state + kBegun)) {
        end = reinterpret_cast<const Job*>(state)->Run(worker);
        state_.store(kWaiting, std::memory_order_release);
      }
    }
  }

 private:
  static constexpr uintptr_t kVacant = 0, kWaiting = 1, kBegun = 1;

  std::atomic<uintptr_t> state_{kVacant};  // or the address of a job, plus `kBegun` once it is
};

inline std::atomic<Clock::time_point> next_call_due{};
inline thread_local bool is_pool_thread = false;               // known once it has helped
inline thread_local bool is_dispatched_in_succession = false;  // see `LoneDispatch`

inline void ExpectNextCall(Patience patience = kBetweenCalls, Clock::time_point start = {}) {
  next_call_due.store(patience.AfterWorkSince(start), std::memory_order_relaxed);
}

inline bool InQuickSuccession() {
  return is_dispatched_in_succession || Mailbox::Of(1).HasHelper() ||
         Clock::now() < next_call_due.load();
}

}  // namespace sparse_jit
