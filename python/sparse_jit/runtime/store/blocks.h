// The memory of the arrays that the runtime holds.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "../arena.h"

namespace sparse_jit {

// Large pieces of memory that the next call will want again. `free` would return them to the
// system, and faulting them back in takes several times as long as filling them does.
class Spares {
 public:
  struct Piece {
    char* data;
    int64_t capacity;
  };

  // The reservation ensures that `Give` cannot throw.
  Spares() { pieces_.reserve(kMostBytes / kLeastBytes + 1); }

  // The piece's data is null if the memory cannot be allocated.
  Piece Take(int64_t bytes) {
    if (bytes >= kLeastBytes) {
      std::lock_guard lock(mutex_);
      for (auto piece = pieces_.end(); piece != pieces_.begin();)
        if (--piece; bytes <= piece->capacity && piece->capacity <= bytes + bytes / 4) {
          Piece found = *piece;
          pieces_.erase(piece), bytes_ -= found.capacity;
          return found;
        }
      bytes += bytes / 16;  // The margin lets the piece serve a count that has grown a little.
    }
    int64_t capacity = (bytes / kLine + 1) * kLine;
    Piece piece{static_cast<char*>(std::aligned_alloc(kLine, capacity)), capacity};
    if (piece.data) PreferHugePages(piece.data, capacity);
    return piece;
  }

  void Give(Piece piece) {
    if (!piece.data || piece.capacity < kLeastBytes || piece.capacity > kMostBytes)
      return std::free(piece.data);
    std::lock_guard lock(mutex_);
    pieces_.push_back(piece), bytes_ += piece.capacity;
    Trim(kMostBytes);
  }

  void Clear() {
    std::lock_guard lock(mutex_);
    Trim(0);
  }

 private:
  static constexpr int64_t kLine = 64, kLeastBytes = 256 << 10, kMostBytes = 256 << 20;

  void Trim(int64_t most) {
    for (; bytes_ > most; pieces_.erase(pieces_.begin()))
      std::free(pieces_.front().data), bytes_ -= pieces_.front().capacity;
  }

  std::mutex mutex_;
  std::vector<Piece> pieces_;  // the oldest first
  int64_t bytes_ = 0;
};

// The spares are never destroyed, since XLA's threads may outlive static destructors.
inline Spares& spares = *new Spares;
inline std::atomic<int64_t> held_bytes{0}, held_peak_bytes{0};

// One array. It is complete before a second owner sees it, and then never changes.
class Block {
 public:
  // Returns null if the memory cannot be allocated.
  static std::shared_ptr<Block> Of(int64_t bytes) {
    auto block = std::make_shared<Block>();
    if (!(block->piece_ = spares.Take(bytes)).data) return nullptr;
    RecordPeak(held_peak_bytes, held_bytes += block->bytes_ = bytes);
    return block;
  }

  Block() = default;
  Block(const Block&) = delete;
  ~Block() { spares.Give(piece_), held_bytes -= bytes_; }

  char* data() const { return piece_.data; }
  int64_t bytes() const { return bytes_; }

 private:
  Spares::Piece piece_{};
  int64_t bytes_ = 0;
};

using Blocks = std::vector<std::shared_ptr<Block>>;

}  // namespace sparse_jit
