// Putting the entries of each row in the order of their keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "sorting.h"

namespace sparse_jit {

// Sorts one row at a time. Entries with equal keys keep their order.
class RowRanker {
 public:
  // Only the entries that `stay` count, and only the first `most` of a row need be in order.
  RowRanker(const std::vector<Key>& keys, const bool* stay, int64_t most)
      : keys_(keys), stay_(stay), most_(most) {}

  // Fills the row's places in `order`, and returns how many of its entries stay.
  int32_t operator()(int32_t first, int32_t end, int32_t* order) {
    // An item is the leading half of an entry's first key, and then its number.
    const Key& leading = keys_.front();
    items_.resize(end - first);
    size_t count = 0;
    for (int32_t e = first; e < end; count += stay_[e++])
      items_[count] = (leading.wide ? leading[e] >> 32 : leading[e]) << 32 | uint32_t(e);
    if (keys_.size() == 1 && !leading.wide) Sort(count, std::less<>());
    else Sort(count, [&](uint64_t a, uint64_t b) { return IsBefore(a, b); });
    std::copy_n(items_.begin(), end - first, order + first);
    return count;
  }

 private:
  template <typename Before>
  void Sort(size_t count, Before before) {
    auto begin = items_.begin(), end = begin + count;
    if (size_t(most_) < count) std::partial_sort(begin, begin + most_, end, before);
    else std::sort(begin, end, before);
  }

  bool IsBefore(uint64_t a, uint64_t b) const {
    if ((a ^ b) >> 32 == 0)
      for (const Key& key : keys_)
        if (key[uint32_t(a)] != key[uint32_t(b)]) return key[uint32_t(a)] < key[uint32_t(b)];
    return a < b;
  }

  const std::vector<Key>& keys_;
  const bool* stay_;
  int64_t most_;
  std::vector<uint64_t> items_;
};

}  // namespace sparse_jit
