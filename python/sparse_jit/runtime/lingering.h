// Keeping helper threads at hand from one call to the next.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>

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

// Waking a pool thread takes as long as a small kernel does. So where calls come in quick
// succession, as in a solver, a helper waits a moment for the next before it goes back to the pool.
class alignas(64) Mailbox {
 public:
  // It shares a cache line with the state.
  struct Job {
    std::shared_ptr<TaskQueue> queue;
    void (*drain)(TaskQueue&, int64_t, const void*);
    const void* make_worker;
    int64_t worker;
    Patience patience;  // for the next

    // Returns until when to wait.
    Clock::time_point Run() {
      Clock::time_point start = Clock::now();
      drain(*std::exchange(queue, nullptr), worker, make_worker);
      return patience.AfterWorkSince(start);
    }
  };

  static Mailbox& Of(int64_t worker) {
    static Mailbox boxes[kCount];
    return boxes[worker % kCount];
  }

  // Takes the job only if a helper is waiting.
  bool Post(Job& job) {
    State waiting = kWaiting;
    if (!state_.compare_exchange_strong(waiting, kClaimed)) return false;
    job_ = std::move(job);
    state_.store(kFull, std::memory_order_release);
    return true;
  }

  bool HasHelper() const { return state_.load() == kWaiting; }

  void Linger(Clock::time_point end) {
    for (Job job; Receive(job, end);) end = job.Run();
  }

 private:
  enum State { kVacant, kWaiting, kClaimed, kFull };
  static constexpr int64_t kCount = 256;

  bool Receive(Job& job, Clock::time_point end) {
    State state = kVacant;
    if (!state_.compare_exchange_strong(state, kWaiting)) return false;
    while ((state = state_.load()) != kFull) {
      bool is_late = state == kWaiting && Clock::now() > end;
      if (is_late && state_.compare_exchange_strong(state, kVacant)) return false;
      std::this_thread::yield();  // XLA may have work of its own for this core
    }
    job = std::move(job_);
    state_.store(kVacant);
    return true;
  }

  std::atomic<State> state_{kVacant};
  Job job_;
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
