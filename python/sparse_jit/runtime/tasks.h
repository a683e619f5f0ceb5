// Running independent tasks on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "spinning.h"

namespace sparse_jit {

// Each worker starts on a contiguous share of its own, and then helps with the others' shares from
// their far ends. So repeated calls find nearly all of their data in the same core's cache.
class TaskQueue {
 public:
  // Reuses this thread's last queue, unless a late helper still holds it. Allocating a queue would
  // take a twentieth of the time of a small product.
  static std::shared_ptr<TaskQueue> Of(int64_t tasks, int64_t workers) {
    thread_local std::shared_ptr<TaskQueue> last;
    if (last.use_count() != 1) last = std::make_shared<TaskQueue>();
    std::atomic_thread_fence(std::memory_order_acquire);
    last->Fill(tasks, workers);
    return last;
  }

  // Runs tasks until none is left. `make_worker` is called only once a task has been taken, since
  // it may be destroyed after the last task.
  template <typename MakeWorker>
  static void Drain(const Mailbox::Job& job, int64_t worker) {
    int64_t task = job.queue->Take(worker);
    if (task < 0) return;
    auto run = (*static_cast<const MakeWorker*>(job.make_worker))();
    for (; task >= 0; task = job.queue->Take(worker)) run(task);
  }

  // This counts the helpers that were woken from the pool. The mailboxes track the other helpers.
  std::atomic<int64_t> woken_at_work{0};

 private:
  static constexpr auto relaxed = std::memory_order_relaxed;

  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed, end;
    int64_t next;  // Only the share's owner uses this.
  };

  void Fill(int64_t tasks, int64_t workers) {
    if (int64_t(shares_.size()) != workers) shares_ = std::vector<Share>(workers);
    for (int64_t w = 0; w < workers; ++w) {
      int64_t begin = tasks * w / workers, end = tasks * (w + 1) / workers;
      shares_[w].next = begin;
      shares_[w].end.store(end, relaxed);
      shares_[w].unclaimed.store(end - begin, relaxed);
    }
  }

  int64_t Take(int64_t worker) {
    for (size_t n = 0; n < shares_.size(); ++n) {
      Share& share = shares_[(worker + n) % shares_.size()];
      if ((n == 0 || share.unclaimed.load() > 0) && share.unclaimed.fetch_sub(1) > 0)
        return n == 0 ? share.next++ : share.end.fetch_sub(1, relaxed) - 1;
    }
    return -1;
  }

  std::vector<Share> shares_;
};

// Runs all tasks. Each thread that joins in calls `make_worker()` once, and then calls the result
// with each of its tasks. Neither call may throw. The caller works too, and waits only for threads
// that have begun, so a busy pool cannot deadlock.
template <typename Pool, typename MakeWorker>
void RunTasks(Pool& pool, int64_t tasks, int64_t workers, const MakeWorker& make_worker) {
  workers = std::min({workers, tasks, Mailbox::kCount});
  if (workers <= 1) {
    auto run = make_worker();
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return ExpectNextCall();
  }
  auto queue = TaskQueue::Of(tasks, workers);
  // XLA moves a program to its pool for operations that need the pool's threads. A helper that
  // waits there is kept from those operations, so it waits only briefly.
  Patience patience = is_pool_thread ? kWithinProgram : kBetweenCalls;
  Mailbox::Job job{TaskQueue::Drain<MakeWorker>, queue.get(), &make_worker, patience};
  bool spins = InQuickSuccession();
  for (int64_t w = 1; w < workers; ++w) {
    if (Mailbox::Of(w).Post(job)) continue;
    pool.Schedule([queue, job, w, spins] {
      is_pool_thread = true;
      ++queue->woken_at_work;
      Clock::time_point end = job.Run(w);
      --queue->woken_at_work;
      if (spins) Mailbox::Of(w).Spin(w, end);
    });
  }
  job.drain(job, 0);
  for (int64_t w = 1; w < workers; ++w) Mailbox::Of(w).Recall(job);
  SpinWhile([&] { return queue->woken_at_work > 0; });
  ExpectNextCall();
}

}  // namespace sparse_jit
