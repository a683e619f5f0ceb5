// Conversions of indices, found again by the content of those indices.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <list>
#include <string_view>
#include <unordered_set>

#include "blocks.h"

namespace sparse_jit {

class Memo {
 public:
  using Contents = std::vector<std::string_view>;

  struct Entry {
    uint64_t sketch;
    int64_t work;  // the key of the computation that made `results` from `sources`
    int64_t serial;  // a unique number, which can therefore stand for all of the sources
    const void* owner;  // If not null, the entry lasts only as long as this buffer of values.
    Blocks sources, results;

    int64_t Bytes() const {
      int64_t bytes = 0;
      for (const Blocks* blocks : {&sources, &results})
        for (const auto& block : *blocks) bytes += block->bytes();
      return bytes;
    }
  };

  // Hashes a few sampled words. The hash only says which entry is worth comparing in full.
  static uint64_t Sketch(int64_t work, const Contents& contents) {
    uint64_t hash = work;
    for (std::string_view content : contents) {
      size_t words = content.size() / 4, stride = (words / kSampled) | 1;
      for (size_t at = 0; at < words; at += stride) {
        uint32_t word;
        std::memcpy(&word, content.data() + 4 * at, 4);
        hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15;
      }
    }
    return hash;
  }

  // Returns the entry with exactly these sources, or null. `equal` compares the bytes at a pointer
  // with one of the contents, and runs outside the lock.
  template <typename Equal>
  std::shared_ptr<const Entry> Find(int64_t work, const Contents& contents, Equal equal) {
    auto entry = Latest(Sketch(work, contents));
    if (!most_bytes_ || !entry || entry->work != work || entry->sources.size() != contents.size()) return nullptr;
    for (size_t n = 0; n < contents.size(); ++n) {
      const Block& source = *entry->sources[n];
      if (size_t(source.bytes()) != contents[n].size() || !equal(source.data(), contents[n]))
        return nullptr;
    }
    return entry;
  }

  // May keep an entry. The first sources of a computation are kept at once. Later sources must be
  // offered a second time, so a sequence of new patterns costs no more memory.
  void Offer(Entry offered, const Contents& contents) {
    int64_t most_bytes = most_bytes_;
    if (!most_bytes) return;
    auto entry = std::make_shared<Entry>(std::move(offered));
    entry->sketch = Sketch(entry->work, contents);
    if (entry->owner) ForgetOlder(*entry);
    int64_t bytes = entry->Bytes();
    for (std::string_view content : contents) bytes += content.size();
    if (bytes > most_bytes || !IsExpectedAgain(*entry)) return;
    for (std::string_view content : contents) {
      auto copy = entry->sources.emplace_back(Block::Of(content.size()));
      if (!copy) return;
      std::copy(content.begin(), content.end(), copy->data());
    }
    std::lock_guard lock(mutex_);
    entries_.remove_if([&](const auto& old) { return old->sketch == entry->sketch; });
    entries_.push_front(entry);
    int64_t total = 0, count = 0;
    entries_.remove_if([&](const auto& each) {
      return (total += each->Bytes()) > most_bytes || ++count > kMostKept;
    });
  }

  // With a limit of zero, the memo neither finds nor keeps anything.
  void Limit(int64_t bytes) { most_bytes_ = bytes; }

  int64_t NewSerial() { return ++last_serial_; }

  void Clear() {
    std::lock_guard lock(mutex_);
    entries_.clear();
    sighted_.clear();
    offered_.clear();
  }

  void Forget(int64_t work) {
    std::lock_guard lock(mutex_);
    entries_.remove_if([&](const auto& entry) { return entry->work == work; });
    offered_.erase(work);
  }

 private:
  static constexpr int64_t kSampled = 61, kMostKept = 1024;
  static constexpr size_t kMostSighted = 1024;

  std::shared_ptr<const Entry> Latest(uint64_t sketch) {
    std::lock_guard lock(mutex_);
    auto found = std::find_if(entries_.begin(), entries_.end(),
                              [&](const auto& entry) { return entry->sketch == sketch; });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return entries_.front();
  }

  // Values that have been overwritten, as by a step of training, do not come back.
  void ForgetOlder(const Entry& entry) {
    std::lock_guard lock(mutex_);
    entries_.remove_if(
        [&](const auto& old) { return old->owner == entry.owner && old->work == entry.work; });
  }

  bool IsExpectedAgain(const Entry& entry) {
    std::lock_guard lock(mutex_);
    uint64_t sketch = entry.sketch;
    if (offered_.insert(entry.work).second) return true;
    if (auto found = std::find(sighted_.begin(), sighted_.end(), sketch); found != sighted_.end())
      return sighted_.erase(found), true;
    if (sighted_.size() == kMostSighted) sighted_.pop_front();
    sighted_.push_back(sketch);
    return false;
  }

  std::mutex mutex_;
  std::list<std::shared_ptr<const Entry>> entries_;  // the latest first
  std::deque<uint64_t> sighted_;
  std::unordered_set<int64_t> offered_;
  std::atomic<int64_t> last_serial_{0}, most_bytes_{0};
};

}  // namespace sparse_jit
