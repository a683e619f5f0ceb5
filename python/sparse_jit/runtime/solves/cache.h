// The latest analyses and factors. They are found by content, so that a gradient, a loop and a
// program under `jit` all find them again, and XLA's operations stay pure functions.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <set>

#include "analysis.h"

namespace sparse_jit {

class Cache {
 public:
  static constexpr int kMostKept = 16;

  struct Entry {
    std::shared_ptr<const Analysis> analysis;
    std::shared_ptr<const void> factors;  // null once they have been dropped to make room
    bool is_complex;
    double bytes;
    const void* owner;  // the buffer of indices that the entry was last used with
  };

  // Returns a copy of the first entry that passes `test`. That entry then counts as the latest.
  template <typename Test>
  Entry Find(const void* owner, Test test) {
    std::lock_guard lock(mutex_);
    auto found = std::find_if(entries_.begin(), entries_.end(), test);
    if (found == entries_.end()) return {};
    found->owner = owner;
    entries_.splice(entries_.begin(), entries_, found);
    return entries_.front();
  }

  // Drops old factors. Call this before making new factors, so that those can have the memory.
  void MakeRoom() {
    std::lock_guard lock(mutex_);
    int count = 0;
    double bytes = 0;
    for (Entry& entry : entries_)
      if (entry.factors && ++count >= kAlwaysKept && (bytes += entry.bytes) > kSpareBytes)
        entry.factors = nullptr;
    // An analysis is far smaller than its factors, and expensive. So the latest entry of each
    // analysis stays, even without factors.
    std::set<const Analysis*> seen;
    entries_.remove_if([&](const Entry& entry) {
      return !seen.insert(entry.analysis.get()).second && !entry.factors;
    });
  }

  // Drops the factors that are not in use. Returns whether that freed enough to try again.
  bool DropFactors() {
    std::lock_guard lock(mutex_);
    double bytes = 0;
    for (Entry& entry : entries_)
      if (entry.factors.use_count() == 1) bytes += entry.bytes, entry.factors = nullptr;
    return bytes > kLeastDropped;
  }

  // Adds an entry, and drops the factors `replaces`. Their analysis stays, since new values will
  // start with it.
  void Add(Entry entry, const void* replaces) {
    std::lock_guard lock(mutex_);
    for (Entry& old : entries_)
      if (old.factors.get() == replaces) old.factors = nullptr;
    entries_.remove_if([&](const Entry& old) { return old.analysis == entry.analysis && !old.factors; });
    entries_.push_front(std::move(entry));
    if (entries_.size() > kMostKept) entries_.pop_back();
  }

  void Clear() {
    std::lock_guard lock(mutex_);
    entries_.clear();
  }

  void Release(const void* owner) {
    std::lock_guard lock(mutex_);
    entries_.remove_if([&](const Entry& entry) { return entry.owner == owner; });
  }

 private:
  static constexpr int kAlwaysKept = 2;
  static constexpr double kSpareBytes = 128 << 20, kLeastDropped = 16 << 20;

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace sparse_jit
