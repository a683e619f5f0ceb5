// Work on indices: sorting, numbering and repacking. Values are only ever moved.
// Every function is safe for any content of its index arrays.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

namespace sparse_jit {

// `Bytes` is a number, or a constant that lets the copies be inlined.
template <typename Bytes>
void TakeItems(const char* items, uint32_t last, Bytes bytes, const int32_t* order, int64_t count,
               char* taken) {
  for (int64_t n = 0; n < count; ++n)
    std::memcpy(taken + n * bytes, items + std::min<uint32_t>(order[n], last) * bytes, bytes);
}

// Copies the items that `order` names. There must be at least one item. An index out of range takes
// the last item.
inline void Take(const char* items, int64_t length, int64_t bytes, const int32_t* order,
                 int64_t count, char* taken) {
  auto take = [&](auto size) { TakeItems(items, length - 1, size, order, count, taken); };
  if (bytes == 4) take(std::integral_constant<int64_t, 4>());
  else if (bytes == 8) take(std::integral_constant<int64_t, 8>());
  else if (bytes == 64) take(std::integral_constant<int64_t, 64>());
  else take(bytes);
}

// Turns counts into positions that stop at `capacity`. Returns the total, capped at INT32_MAX.
inline int32_t Offsets(const int32_t* counts, int64_t height, int64_t capacity, int32_t* positions) {
  int64_t total = positions[0] = 0;
  for (int64_t r = 0; r < height; ++r)
    positions[r + 1] = std::min(total += std::max(counts[r], 0), capacity);
  return std::min<int64_t>(total, std::numeric_limits<int32_t>::max());
}

struct Key {
  const void* data;
  bool wide;
  int bits;
  uint64_t operator[](int64_t e) const {
    return wide ? static_cast<const uint64_t*>(data)[e] : static_cast<const uint32_t*>(data)[e];
  }
};

using Keyed = std::pair<uint64_t, int32_t>;

// Sorts by key. A counting sort on the leading bits leaves buckets that are short, or already
// sorted.
inline void SortKeyed(std::vector<Keyed>& items, int bits) {
  if (std::is_sorted(items.begin(), items.end())) return;
  int leading = 1;
  while (leading < std::min(bits, 18) && (size_t{8} << leading) < items.size()) ++leading;
  int shift = std::max(bits - leading, 0);
  auto bucket = [&](const Keyed& item) { return (item.first >> shift) & ((1 << leading) - 1); };
  std::vector<int32_t> ends((1 << leading) + 1);
  for (const Keyed& item : items) ++ends[bucket(item) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Keyed> sorted(items.size());
  for (const Keyed& item : items) sorted[ends[bucket(item)]++] = item;
  for (int32_t b = 0, begin = 0; b < 1 << leading; begin = ends[b++])
    std::sort(sorted.begin() + begin, sorted.begin() + ends[b]);
  items.swap(sorted);
}

// Returns the number of entries before the padding if their keys increase strictly, or else -1.
inline int64_t CountIfRanked(const std::vector<Key>& keys, const bool* valid, int64_t entries) {
  constexpr int64_t kAtOnce = 1024;
  int64_t count = std::find(valid, valid + entries, false) - valid;
  if (std::find(valid + count, valid + entries, true) != valid + entries) return -1;
  for (int64_t first = 1; first < count; first += kAtOnce) {
    int64_t length = std::min(kAtOnce, count - first);
    int32_t rises[kAtOnce] = {};
    auto compare = [&](const auto* key) {
      for (int64_t n = 0; n < length; ++n)
        rises[n] = (key[n] > key[n - 1]) | ((key[n] == key[n - 1]) & rises[n]);
    };
    for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
      if (key->wide) compare(static_cast<const uint64_t*>(key->data) + first);
      else compare(static_cast<const uint32_t*>(key->data) + first);
    }
    if (std::accumulate(rises, rises + length, 0) < length) return -1;
  }
  return count;
}

// Numbers the distinct tuples of keys in increasing order, and returns how many there are. `group`
// receives each entry's number, or `entries` if the entry is not valid. `first` receives each
// number's first entry.
inline int32_t Rank(const std::vector<Key>& keys, const bool* valid, int64_t entries, int32_t* group,
                    int32_t* first) {
  if (int64_t count = CountIfRanked(keys, valid, entries); count >= 0) {
    for (int32_t* numbers : {group, first}) std::iota(numbers, numbers + count, 0);
    std::fill(group + count, group + entries, entries);
    std::fill(first + count, first + entries, 0);
    return count;
  }
  int bits = 0;
  for (const Key& key : keys) bits += key.bits;
  bool packed = bits < 64;
  std::vector<Keyed> items;
  items.reserve(entries);
  for (int64_t e = 0; e < entries; ++e) {
    if (!valid[e]) continue;
    uint64_t word = 0;
    if (packed)
      for (const Key& key : keys) word = word << key.bits | key[e];
    items.emplace_back(word, e);
  }
  auto before = [&](const Keyed& a, const Keyed& b) {
    if (packed) return a.first < b.first;
    for (const Key& key : keys)
      if (key[a.second] != key[b.second]) return key[a.second] < key[b.second];
    return false;
  };
  if (packed) SortKeyed(items, bits);
  else std::stable_sort(items.begin(), items.end(), before);
  std::fill_n(group, entries, entries);
  std::fill_n(first, entries, 0);
  int32_t count = 0;
  for (size_t n = 0; n < items.size(); ++n) {
    if (n == 0 || before(items[n - 1], items[n])) first[count++] = items[n].second;
    group[items[n].second] = count - 1;
  }
  return count;
}

// Returns false, without sorting, if the coordinates lie too far apart.
inline bool SortByBitmap(const int32_t* source, int32_t* target, int32_t length) {
  constexpr int64_t kMostWords = 4096, kWordsPerEntry = 4;
  int32_t low = source[0], high = source[0];
  for (int32_t n = 1; n < length; ++n)
    low = std::min(low, source[n]), high = std::max(high, source[n]);
  int64_t words = (int64_t(high) - low) / 64 + 1;
  if (words > std::min(kMostWords, kWordsPerEntry * length)) return false;
  uint64_t bitmap[kMostWords];
  std::fill_n(bitmap, words, 0);
  for (int32_t n = 0; n < length; ++n) {
    uint32_t bit = source[n] - low;
    bitmap[bit / 64] |= uint64_t{1} << bit % 64;
  }
  for (int32_t w = 0; w < words; ++w)
    for (uint64_t bits = bitmap[w]; bits; bits &= bits - 1)
      *target++ = low + 64 * w + __builtin_ctzll(bits);
  return true;
}

// Sorts distinct, non-negative coordinates from `source` into `target`.
inline void SortRow(const int32_t* source, int32_t* target, int32_t length) {
  constexpr int32_t kFew = 12, kMostCounted = 96;
  if (length > kFew && SortByBitmap(source, target, length)) return;
  if (length > kMostCounted) {
    std::copy_n(source, length, target);
    std::sort(target, target + length);
    return;
  }
  // Counting the smaller coordinates is quadratic, but it vectorizes and never mispredicts.
  for (int32_t n = 0; n < length; ++n) {
    int32_t smaller = 0;
    for (int32_t m = 0; m < length; ++m) smaller += source[m] < source[n];
    target[smaller] = source[n];
  }
}

}  // namespace sparse_jit
