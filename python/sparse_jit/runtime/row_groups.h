// Repacking CSR into the format `groups`, whose loops have the same length in every lane.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace sparse_jit {

// The buffers of the result. They have room for `lanes` more entries in each window.
struct RowGroups {
  int64_t windows, lanes;
  int32_t *first_rows, *first_groups;  // of each window, and one past the last
  int32_t* first_steps;                // of each group, and one past the last
  int32_t* targets;                    // for each lane, its row within the window, or -1
  int32_t* order;                      // for each lane and step, the place in the CSR
};

// Takes the longest pieces of a window's rows, cuts them to the length of the shortest among them,
// and puts back what was cut off. So no row is ever padded, and an inf stays an inf.
class RowGrouper {
 public:
  static constexpr int32_t kLongestPiece = 128;
  static constexpr int64_t kRowCost = 4;  // in entries

  RowGrouper(const int32_t* positions, int64_t height, RowGroups out)
      : positions_(positions), height_(height), out_(out) {}

  void Run() {
    int64_t cost = positions_[height_] + kRowCost * height_, row = 0;
    out_.first_rows[0] = out_.first_groups[0] = out_.first_steps[0] = 0;
    for (int64_t w = 1; w <= out_.windows; ++w) {
      int64_t first = row, wanted = cost * w / out_.windows;
      for (; row < height_ && positions_[row] + kRowCost * row < wanted; ++row)
        for (int64_t at = positions_[row]; at < positions_[row + 1]; at += kLongestPiece)
          Add(row - first, at, std::min<int64_t>(positions_[row + 1] - at, kLongestPiece));
      GroupWindow();
      out_.first_rows[w] = row;
      out_.first_groups[w] = groups_;
    }
  }

 private:
  struct Piece {
    int32_t row, begin, length;
  };

  void Add(int32_t row, int32_t begin, int32_t length) {
    by_length_[length].push_back({row, begin, length});
  }

  void GroupWindow() {
    for (int32_t length = kLongestPiece; length > 0; --length) {
      std::vector<Piece>& pieces = by_length_[length];
      for (size_t n = 0; n < pieces.size(); ++n) {
        waiting_.push_back(pieces[n]);
        if (int64_t(waiting_.size()) == out_.lanes) Emit(length);
      }
      pieces.clear();
    }
    // Too few are left to fill a group, so they go entry by entry.
    std::vector<Piece> rest;
    rest.swap(waiting_);
    for (const Piece& piece : rest) {
      for (int32_t n = 0; n < piece.length; ++n) {
        waiting_.push_back({piece.row, piece.begin + n, 1});
        if (int64_t(waiting_.size()) == out_.lanes) Emit(1);
      }
    }
    if (waiting_.empty()) return;
    waiting_.resize(out_.lanes, {-1, waiting_[0].begin, 1});
    Emit(1);
  }

  void Emit(int32_t length) {
    int64_t lanes = out_.lanes, step = out_.first_steps[groups_];
    size_t kept = 0;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      Piece piece = waiting_[lane];
      out_.targets[groups_ * lanes + lane] = piece.row;
      for (int32_t n = 0; n < length; ++n) out_.order[(step + n) * lanes + lane] = piece.begin + n;
      piece.begin += length;
      piece.length -= length;
      if (piece.length > length) waiting_[kept++] = piece;
      else if (piece.length > 0) by_length_[piece.length].push_back(piece);
    }
    waiting_.resize(kept);
    out_.first_steps[++groups_] = step + length;
  }

  const int32_t* positions_;
  int64_t height_;
  RowGroups out_;
  int32_t groups_ = 0;
  std::array<std::vector<Piece>, kLongestPiece + 1> by_length_;
  std::vector<Piece> waiting_;  // fewer than a group, none shorter than the current length
};

}  // namespace sparse_jit
