// Arrays that the runtime holds for a running program, because XLA cannot size them.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "blocks.h"

namespace sparse_jit {

// The arrays of one call, by the numbers that the compiler gave them. The call's steps run one
// after another, so they need no lock.
struct Session {
  int64_t run;  // the run id of the XLA program that the session is part of
  Blocks slots;

  std::shared_ptr<Block>& operator[](size_t slot) {
    if (slot >= slots.size()) slots.resize(slot + 1);
    return slots[slot];
  }
};

class Sessions {
 public:
  uint32_t Open(int64_t run) {
    auto session = std::make_shared<Session>(Session{run, {}});
    std::lock_guard lock(mutex_);
    while (!open_.try_emplace(++last_, session).second) {}
    return last_;
  }

  // Returns null once the session is closed.
  std::shared_ptr<Session> Find(uint32_t number) {
    std::lock_guard lock(mutex_);
    auto found = open_.find(number);
    return found == open_.end() ? nullptr : found->second;
  }

  void Close(uint32_t number) {
    // This reference ensures that the session's memory is freed outside the lock.
    auto last_owner = Find(number);
    std::lock_guard lock(mutex_);
    open_.erase(number);
  }

  // A program that fails never reaches the steps that would close its sessions.
  void Abandon(int64_t run) {
    std::lock_guard lock(mutex_);
    for (auto each = open_.begin(); each != open_.end();)
      each = each->second->run == run ? open_.erase(each) : std::next(each);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint32_t, std::shared_ptr<Session>> open_;
  uint32_t last_ = 0;
};

// The sessions are never destroyed, since XLA's threads may outlive static destructors.
inline Sessions& sessions = *new Sessions;

}  // namespace sparse_jit
