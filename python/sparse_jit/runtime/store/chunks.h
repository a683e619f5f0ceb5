// Moving rows between a held array and the chunks that XLA computes on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace sparse_jit {

// The part of `chunk` that lies beyond the array's end is cleared.
inline void ReadChunk(const char* array, int64_t bytes, int64_t start, char* chunk, int64_t size) {
  int64_t inside = start < 0 ? 0 : std::clamp<int64_t>(bytes - start, 0, size);
  if (inside) std::memcpy(chunk, array + start, inside);
  std::memset(chunk + inside, 0, size - inside);
}

inline void WriteChunk(char* array, int64_t bytes, int64_t start, const char* chunk, int64_t size) {
  if (start >= 0 && start < bytes) std::memcpy(array + start, chunk, std::min(size, bytes - start));
}

// Combines each of the `rows` of `width` numbers into its place, unless that is out of range.
template <typename Number, typename Combine>
void PutRows(Number* array, int64_t length, const int32_t* places, const Number* rows,
             int64_t count, int64_t width, Combine combine) {
  for (int64_t n = 0; n < count; ++n) {
    if (places[n] < 0 || places[n] >= length) continue;
    Number* row = array + places[n] * width;
    for (int64_t at = 0; at < width; ++at) row[at] = combine(row[at], rows[n * width + at]);
  }
}

}  // namespace sparse_jit
