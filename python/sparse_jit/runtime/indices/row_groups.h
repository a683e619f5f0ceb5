// Repacking CSR into the format `groups`, whose loops have the same length in every member.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <vector>

namespace sparse_jit {

// The buffers of the result. They have room for `group_size` more entries in each band of each
// window.
struct RowGroups {
  int64_t windows, group_size;
  int32_t *first_rows, *first_groups;  // for each window, and one past the last
  int32_t* first_steps;                // for each group, and one past the last
  uint16_t* targets;                   // for each member, its row within the window, or 0xFFFF
  int32_t* order;                      // for each member and step, the place in the CSR
  int32_t* origins = nullptr;          // if in bands: for each group, the first column of its band
};

// Makes each group from the longest pieces of a window's rows: it cuts them to the length of the
// shortest among them, and puts back what was cut off. So no row is ever padded, and an inf stays
// an inf.
//
// `positions` lists all rows once for each panel of columns. A window goes panel by panel, so that
// the dense rows of a panel stay in the cache. Windows have equal costs, where an entry costs 1 and
// a row costs `row_cost`.
//
// Bands are for a single panel that is too wide for 16-bit columns. Each window has separate bands,
// placed so that its median column is in the middle of one. No group crosses from one band into
// another.
class RowGrouper {
 public:
  static constexpr int32_t kLongestPiece = 128;
  static constexpr int64_t kRowAlignment = 16;  // This keeps the transposes of a window whole.
  static constexpr int64_t kBandWidth = 1 << 16;

  RowGrouper(const int32_t* positions, const int32_t* columns, int64_t panels, int64_t height,
             RowGroups out)
      : positions_(positions), columns_(columns), panels_(panels), height_(height), out_(out) {}

  // `positions` may continue with the rows of further layers, and each layer gets separate windows.
  // Rows cost more in a layer that exceeds its share of `capacity`, so that the layer's windows are
  // no taller.
  void Run(int64_t row_cost, int64_t layers, int64_t capacity) {
    int64_t share = std::max<int64_t>((capacity + layers - 1) / layers, 1);
    out_.first_steps[0] = 0;
    for (int64_t layer = 0; layer < layers; ++layer, positions_ += panels_ * height_) {
      GroupLayer(std::max(row_cost, (row_cost * EntriesBefore(height_) + share - 1) / share));
      out_.first_rows += out_.windows + 1;
      out_.first_groups += out_.windows + 1;
    }
  }

 private:
  struct Piece {
    int32_t row, begin, length;
  };

  void GroupLayer(int64_t row_cost) {
    int64_t total = EntriesBefore(height_) + row_cost * height_, row = 0;
    // With few rows, aligned windows would give all the rows to one thread.
    int64_t step = height_ < 4 * kRowAlignment ? 1 : kRowAlignment;
    out_.first_rows[0] = 0;
    out_.first_groups[0] = groups_;
    for (int64_t w = 1; w <= out_.windows; ++w) {
      int64_t first = row, wanted = total * w / out_.windows;
      while (row < height_ && EntriesBefore(row) + row_cost * row < wanted)
        row = std::min(row + step, height_);
      if (out_.origins) GroupByBands(positions_ + first, row - first);
      else GroupByPanels(positions_ + first, row - first);
      out_.first_rows[w] = row;
      out_.first_groups[w] = groups_;
    }
  }

  int64_t EntriesBefore(int64_t row) const {
    int64_t entries = 0;
    for (int64_t panel = 0; panel < panels_; ++panel)
      entries += positions_[panel * height_ + row] - positions_[panel * height_];
    return entries;
  }

  void GroupByPanels(const int32_t* positions, int32_t rows) {
    for (int64_t panel = 0; panel < panels_; ++panel, positions += height_) {
      for (int32_t row = 0; row < rows; ++row)
        Add({row, positions[row], positions[row + 1] - positions[row]});
      GroupAdded();
    }
    GroupLeftovers();
  }

  void GroupByBands(const int32_t* positions, int32_t rows) {
    int64_t edge = MedianColumn(positions[0], positions[rows]) + kBandWidth / 2;
    auto origin_of = [&](int64_t at) {
      return std::max<int64_t>(columns_[at] - ((columns_[at] - edge) & (kBandWidth - 1)), 0);
    };
    std::map<int64_t, std::vector<Piece>> bands;
    for (int32_t row = 0; row < rows; ++row) {
      for (int32_t at = positions[row], end = at; at < positions[row + 1]; at = end) {
        while (end < positions[row + 1] && origin_of(end) == origin_of(at)) ++end;
        bands[origin_of(at)].push_back({row, at, end - at});
      }
    }
    for (const auto& [origin, pieces] : bands) {
      int32_t first = groups_;
      for (const Piece& piece : pieces) Add(piece);
      GroupAdded();
      GroupLeftovers();
      std::fill(out_.origins + first, out_.origins + groups_, origin);
    }
  }

  // Estimates the median column from a sample.
  int64_t MedianColumn(int64_t begin, int64_t end) const {
    std::vector<int32_t> sample;
    for (int64_t at = begin; at < end; at += (end - begin) / 64 + 1) sample.push_back(columns_[at]);
    std::sort(sample.begin(), sample.end());
    return sample.empty() ? 0 : sample[sample.size() / 2];
  }

  void Add(Piece whole) {
    for (int64_t done = 0; done < whole.length; done += kLongestPiece) {
      int32_t length = std::min<int64_t>(whole.length - done, kLongestPiece);
      by_length_[length].push_back({whole.row, int32_t(whole.begin + done), length});
    }
  }

  void GroupAdded() {
    // The pieces that the previous panel left over take part again.
    for (const Piece& piece : waiting_) by_length_[piece.length].push_back(piece);
    waiting_.clear();
    for (int32_t length = kLongestPiece; length > 0; --length) {
      std::vector<Piece>& pieces = by_length_[length];
      for (size_t n = 0; n < pieces.size(); ++n) {
        waiting_.push_back(pieces[n]);
        if (int64_t(waiting_.size()) == out_.group_size) Emit(length);
      }
      pieces.clear();
    }
  }

  // Too few pieces are left to fill a group, so they are grouped entry by entry.
  void GroupLeftovers() {
    std::vector<Piece> rest;
    rest.swap(waiting_);
    for (const Piece& piece : rest) {
      for (int32_t n = 0; n < piece.length; ++n) {
        waiting_.push_back({piece.row, piece.begin + n, 1});
        if (int64_t(waiting_.size()) == out_.group_size) Emit(1);
      }
    }
    if (waiting_.empty()) return;
    waiting_.resize(out_.group_size, {-1, waiting_[0].begin, 1});
    Emit(1);
  }

  void Emit(int32_t length) {
    int64_t group_size = out_.group_size, step = out_.first_steps[groups_];
    size_t kept = 0;
    for (int64_t member = 0; member < group_size; ++member) {
      Piece piece = waiting_[member];
      out_.targets[groups_ * group_size + member] = piece.row;
      for (int32_t n = 0; n < length; ++n) out_.order[(step + n) * group_size + member] = piece.begin + n;
      piece.begin += length;
      piece.length -= length;
      if (piece.length > length) waiting_[kept++] = piece;
      else if (piece.length > 0) by_length_[piece.length].push_back(piece);
    }
    waiting_.resize(kept);
    out_.first_steps[++groups_] = step + length;
  }

  const int32_t *positions_, *columns_;
  int64_t panels_, height_;
  RowGroups out_;
  int32_t groups_ = 0;
  std::array<std::vector<Piece>, kLongestPiece + 1> by_length_;
  // Too few pieces for a group wait here. None is shorter than the current length.
  std::vector<Piece> waiting_;
};

// Makes each column relative to its group's origin. `columns` has the low bits of each member's
// column at each step.
inline void CountFromOrigins(const RowGroups& groups, uint16_t* columns) {
  for (int64_t g = 0, at = 0; g < groups.first_groups[groups.windows]; ++g)
    for (; at < groups.first_steps[g + 1] * groups.group_size; ++at) columns[at] -= groups.origins[g];
}

}  // namespace sparse_jit
