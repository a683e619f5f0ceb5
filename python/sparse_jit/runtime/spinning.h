// Keeping helper threads at hand from one call to the next.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace sparse_jit {

class TaskQueue;
using Clock = std::chrono::steady_clock;

// How long a helper waits for another call.
using Patience = std::chrono::microseconds;
inline constexpr Patience kWithinProgram{15}, kBetweenCalls{150};

template <typename Condition>
void SpinWhile(Condition holds) {
  constexpr int kSpinsBeforeYield = 1 << 14;
  for (int spins = 0; holds(); ++spins)
    if (spins > kSpinsBeforeYield) std::this_thread::yield();
}

// A mailbox hands jobs to one waiting helper thread. Waking a pool thread takes as long as a small
// kernel does. So where calls come in quick succession, as in a solver, a helper waits a moment for
// the next call before it goes back to the pool.
class alignas(64) Mailbox {
 public:
  static constexpr int64_t kCount = 1024;

  struct Job {
    void (*drain)(const Job&, int64_t worker);
    TaskQueue* queue;
    const void* make_worker;
    Patience patience;  // how long to wait for the next job

    // Runs the job, and returns the time until which to wait for the next one.
    Clock::time_point Run(int64_t worker) const {
      drain(*this, worker);
      return Clock::now() + patience;
    }
  };

  static Mailbox& Of(int64_t worker) {
    static Mailbox boxes[kCount];
    return boxes[worker % kCount];
  }

  // Accepts the job only if a helper is waiting. The job must then live until it is recalled.
  bool Post(const Job& job) {
    uintptr_t waiting = kWaiting;
    return state_.compare_exchange_strong(waiting, uintptr_t(&job));
  }

  // Takes the job back, or waits for the helper that has begun it. If the job were left to a late
  // helper, the next call would wake another thread, whose spinning in the pool keeps that helper
  // late.
  void Recall(const Job& job) {
    uintptr_t posted = uintptr_t(&job);
    if (state_.load() == posted && state_.compare_exchange_strong(posted, kWaiting)) return;
    SpinWhile([&] { return state_.load() == uintptr_t(&job) + kBegun; });
  }

  bool HasHelper() const { return state_.load() == kWaiting; }

  void Spin(int64_t worker, Clock::time_point end) {
    uintptr_t state = kVacant;
    if (!state_.compare_exchange_strong(state, kWaiting)) return;
    while (true) {
      if ((state = state_.load()) == kWaiting) {
        if (Clock::now() > end && state_.compare_exchange_strong(state, kVacant)) return;
        std::this_thread::yield();  // XLA may have work of its own for this core.
      } else if (state_.compare_exchange_strong(state, state + kBegun)) {
        end = reinterpret_cast<const Job*>(state)->Run(worker);
        state_.store(kWaiting, std::memory_order_release);
      }
    }
  }

 private:
  static constexpr uintptr_t kVacant = 0, kWaiting = 1, kBegun = 1;

  // The state is `kVacant`, `kWaiting`, or a job's address, plus `kBegun` once that job has begun.
  std::atomic<uintptr_t> state_{kVacant};
};

inline std::atomic<Clock::time_point> next_call_due{};
inline thread_local bool is_pool_thread = false;  // true once this thread has helped with a job

inline void ExpectNextCall(Patience patience = kBetweenCalls) {
  next_call_due.store(Clock::now() + patience, std::memory_order_relaxed);
}

inline bool InQuickSuccession() {
  return Mailbox::Of(1).HasHelper() || Clock::now() < next_call_due.load();
}

}  // namespace sparse_jit
