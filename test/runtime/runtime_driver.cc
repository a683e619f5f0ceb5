// Exercises the runtime's headers without XLA, whose own threads ThreadSanitizer cannot follow.
#include <climits>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "arena.h"
#include "cores.h"
#include "indices/bitmap.h"
#include "indices/compress.h"
#include "indices/ranking.h"
#include "indices/sorting.h"
#include "indices/row_groups.h"
#include "indices/row_order.h"
#include "indices/runs.h"
#include "memory_limits.h"
#include "store/chunks.h"
#include "store/memo.h"
#include "store/sessions.h"
#include "tasks.h"
#include "indices/well_formed.h"

using namespace sparse_jit;
using Ints = std::vector<int32_t>;

#define CHECK(condition) \
  if (!(condition)) std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)

std::mt19937 rng(0);

// In [0, extent), but for a share of wild ones.
Ints Draw(int count, int extent, int wild_percent, bool sorted = false) {
  const int32_t wild[] = {INT_MIN, -extent - 1, -1, extent, extent + 1, INT_MAX};
  Ints drawn(count);
  for (int32_t& x : drawn) x = rng() % extent;
  if (sorted) std::sort(drawn.begin(), drawn.end());
  for (int32_t& x : drawn)
    if (int(rng() % 100) < wild_percent) x = wild[rng() % 6];
  return drawn;
}

struct Team {
  int64_t size = 1 + rng() % 3;

  template <typename Task>
  void Run(int64_t count, Task task) const {
    std::vector<std::thread> threads;
    for (int64_t n = 1; n < count; ++n) threads.emplace_back(task, n);
    task(0);
    for (std::thread& thread : threads) thread.join();
  }
};

void CheckExpand(int wild) {
  int entries = 1 + rng() % 10000;
  Ints positions = Draw(2 + rng() % 900, entries + 1, wild, true), rows(entries), want(entries);
  positions[0] = 0;
  Expand(Team(), positions.data(), positions.size(), rows.data(), entries);
  for (int64_t at : positions)
    if (at >= -entries && at < entries) ++want[(at + entries) % entries];
  --want[0];
  std::partial_sum(want.begin(), want.end(), want.begin());
  CHECK(rows == want);
}

void CheckGroups(const Ints& positions, int entries) {
  int height = positions.size() - 1, bands = rng() % 2 * 5, panels = bands || height % 2 ? 1 : 2;
  int windows = 2 + rng() % 3, group_size = 1 << rng() % 4;
  int steps = entries / group_size + windows * std::max(bands, 1);
  int longest = RowGrouper::kLongestPiece, pieces = positions.size() + entries / longest;
  int most = bands ? steps : std::min(steps, pieces + windows * longest);
  Ints rows(windows + 1), groups(windows + 1), first(most + 1), origins(most);
  Ints order(steps * group_size), visits(positions.back());
  Ints columns = Draw(entries, 4 * RowGrouper::kBandWidth, 0, rng() % 2);
  std::vector<uint16_t> targets(most * group_size), narrow;
  RowGroups out{windows, group_size, rows.data(), groups.data(), first.data(), targets.data(),
                order.data(), bands ? origins.data() : nullptr};
  RowGrouper(positions.data(), columns.data(), panels, height / panels, out).Run(4, 1, entries);
  for (int32_t at : order) narrow.push_back(columns[at]);
  if (bands) CountFromOrigins(out, narrow.data());
  for (int g = 0; g < groups.back(); ++g) {
    for (int at = first[g] * group_size; at < first[g + 1] * group_size; ++at) {
      if (targets[g * group_size + at % group_size] != 0xFFFF) ++visits.at(order[at]);
      CHECK(!bands || (origins[g] >= 0 && origins[g] + narrow[at] == columns[order[at]]));
    }
  }
  CHECK(std::count(visits.begin(), visits.end(), 1) == positions.back());
}

// However unequal they are, each has all its rows and entries, in windows no taller than planned.
void CheckLayers() {
  int layers = 1 + rng() % 4, panels = 1 + rng() % 2, height = 1 + rng() % 300, windows = 4;
  Ints positions{0};
  for (int layer = 0; layer < layers; ++layer) {
    int full_rows = rng() % (height + 1), length = rng() % 40;
    for (int row = 0; row < panels * height; ++row)
      positions.push_back(positions.back() + (row % height < full_rows) * length);
  }
  int entries = positions.back(), group_size = 4, steps = entries / group_size + layers * windows;
  int share = (entries + layers - 1) / layers, tallest = (share + 4 * height) / windows / 4 + 18;
  Ints rows(layers * (windows + 1)), groups(rows), first(steps + 1), order(steps * group_size);
  std::vector<uint16_t> targets(steps * group_size);
  RowGroups out{windows, group_size, rows.data(), groups.data(), first.data(), targets.data(),
                order.data()};
  RowGrouper(positions.data(), nullptr, panels, height, out).Run(4, layers, entries);
  Ints visits(entries);
  for (int n = 0; n < layers * windows; ++n) {
    int layer = n / windows, w = n + layer;
    CHECK(rows[w + 1] - rows[w] <= tallest && rows[layer * (windows + 1) + windows] == height);
    for (int g = groups[w]; g < groups[w + 1]; ++g) {
      for (int at = first[g] * group_size; at < first[g + 1] * group_size; ++at) {
        if (targets[g * group_size + at % group_size] == 0xFFFF) continue;
        int row = std::upper_bound(positions.begin(), positions.end(), order[at]) - positions.begin();
        CHECK((row - 1) / (panels * height) == layer && ++visits.at(order[at]));
        CHECK((row - 1) % height == rows[w] + targets[g * group_size + at % group_size]);
      }
    }
  }
  CHECK(visits == Ints(entries, 1));
}

void CheckTranspose(const Ints& given, const Ints& columns, int width) {
  int height = given.size() - 1, kept = given.back();
  Ints positions(width + 1), rows(kept), order(kept), stable(kept);
  Transpose(Team(), given.data(), height, columns.data(), width, positions.data(), rows.data(),
            order.data(), [](int64_t e) { return e; });
  std::iota(stable.begin(), stable.end(), 0);
  auto by_column = [&](int a, int b) { return columns[a] < columns[b]; };
  std::stable_sort(stable.begin(), stable.end(), by_column);
  CHECK(order == stable && positions[0] == 0 && positions.back() == kept);
  for (int column = 0; column < width; ++column)
    for (int at = positions[column]; at < positions[column + 1]; ++at)
      CHECK(columns[order[at]] == column && Within(order[at] - given[rows[at]],
                                                   given[rows[at] + 1] - given[rows[at]]));
}

void CheckIndices(int wild) {
  int height = 1 + rng() % 90, width = 1 + rng() % 20, entries = 1 + rng() % 600;
  Ints given = Draw(height + 1, entries + 1, wild, true), columns = Draw(entries, width, wild);
  Ints positions(height + 1), coordinates(entries), order(entries);
  if (!wild) given[0] = 0;
  Compressed out{height, positions.data(), coordinates.data(), order.data()};
  Tidy(Team(), given.data(), columns.data(), entries, width, out);
  CHECK(positions[0] == 0 && positions.back() <= entries);
  CHECK(std::is_sorted(positions.begin(), positions.end()));
  for (int32_t column : coordinates) CHECK(Within(column, width));
  CheckGroups(positions, entries);
  CheckTranspose(positions, coordinates, width);

  Ints rows = Draw(entries, height, wild, rng() % 2), group(entries), first(entries);
  Compress(Team(), rows.data(), columns.data(), entries, out);
  Ints stable;
  for (int e = 0; e < entries; ++e)
    if (Within(rows[e], height)) stable.push_back(e);
  std::stable_sort(stable.begin(), stable.end(), [&](int a, int b) { return rows[a] < rows[b]; });
  for (size_t at = 0; at < stable.size(); ++at) CHECK(coordinates[at] == columns[stable[at]]);
  stable.resize(entries, entries);
  CHECK(positions[0] == 0 && order == stable);
  for (int r = 0; r < height; ++r)
    CHECK(positions[r + 1] - positions[r] == std::count(rows.begin(), rows.end(), r));

  auto valid = std::make_unique<bool[]>(entries);
  std::map<std::pair<int, int>, int> distinct;
  for (int e = 0; e < entries; ++e)
    if ((valid[e] = Within(rows[e], height) && Within(columns[e], width)))
      distinct[{rows[e], columns[e]}];
  int bits = rng() % 2 ? 7 : 32;
  std::vector<Key> keys = {{rows.data(), false, bits}, {columns.data(), false, bits}};
  CHECK(Rank(keys, valid.get(), entries, group.data(), first.data()) == int(distinct.size()));

  // Ranked already, or but for a repeat.
  Ints ranked_rows, ranked_columns;
  for (auto& [at, _] : distinct)
    ranked_rows.push_back(at.first), ranked_columns.push_back(at.second);
  int count = distinct.size(), repeats = count > 1 && rng() % 2;
  if (int e = repeats ? 1 + rng() % (count - 1) : 0)
    ranked_rows[e] = ranked_rows[e - 1], ranked_columns[e] = ranked_columns[e - 1];
  ranked_rows.resize(entries), ranked_columns.resize(entries);
  for (int e = 0; e < entries; ++e) valid[e] = e < count;
  keys = {{ranked_rows.data(), false, bits}, {ranked_columns.data(), false, bits}};
  CHECK(Rank(keys, valid.get(), entries, group.data(), first.data()) == count - repeats);

  Ints wanted = Draw(entries, height, wild), taken(entries);
  Take(reinterpret_cast<char*>(given.data()), height, 4, wanted.data(), entries,
       reinterpret_cast<char*>(taken.data()));
  for (int e = 0; e < entries; ++e)
    CHECK(taken[e] == given[Within(wanted[e], height) ? wanted[e] : height - 1]);

  Offsets(given.data(), height, entries, positions.data());
  CHECK(std::is_sorted(positions.begin(), positions.end()) && positions.back() <= entries);
}

void CheckPairs(int wild) {
  int height = 1 + rng() % (rng() % 2 ? 90 : 5), width = 1 + rng() % 20, entries = 1 + rng() % 600;
  Ints rows = Draw(entries, height, wild, true), columns = Draw(entries, width, wild), pairs;
  for (int e = 0; e < entries; ++e) pairs.insert(pairs.end(), {rows[e], columns[e]});
  Ints positions(height + 1), coordinates(entries);
  bool passed = true;
  for (int first = 0, share = 1 + rng() % 300; first < entries; first += share)
    passed &= SplitPairs(pairs.data(), first, std::min(first + share, entries), height, width,
                         positions.data(), coordinates.data());
  CHECK(passed == (std::is_sorted(rows.begin(), rows.end()) && rows[0] >= 0 &&
                   rows.back() < height && AreWithin(columns.data(), 0, entries, width)));
  for (int r = 0; passed && r <= rows.back(); ++r)
    CHECK(positions[r] == std::lower_bound(rows.begin(), rows.end(), r) - rows.begin());
  CHECK(!passed || coordinates == columns);
}

// Most draws are canonical, or but for one entry.
void CheckCountIfCanonical(int wild) {
  int64_t extents[] = {int64_t(1 + rng() % (rng() % 2 ? 12 : 300)), int64_t(1 + rng() % 12)};
  Ints flat = Draw(1 + rng() % 9, extents[0] * extents[1], 0, true), rows, columns, pairs;
  if (rng() % 4 == 0) std::swap(flat[rng() % flat.size()], flat[0]);
  bool canonical = std::adjacent_find(flat.begin(), flat.end(), std::greater_equal()) == flat.end();
  for (int32_t at : flat) {
    rows.push_back(at / extents[1]);
    columns.push_back(int(rng() % 100) < wild ? Draw(1, extents[1], 100)[0] : at % extents[1]);
    canonical &= Within(columns.back(), extents[1]);
    pairs.insert(pairs.end(), {rows.back(), columns.back()});
  }
  int64_t want = canonical ? flat.size() : -1, entries = flat.size() + rng() % 3;
  pairs.resize(2 * entries, extents[0]), columns.resize(entries, -7);
  CHECK(CountIfCanonical(pairs.data(), entries, extents, 2) == want);
  if (!std::is_sorted(rows.begin(), rows.end())) return;
  Ints positions;
  for (int r = 0; r <= extents[0]; ++r)
    positions.push_back(std::lower_bound(rows.begin(), rows.end(), r) - rows.begin());
  CHECK(CountIfCanonical(positions.data(), extents[0], columns.data(), entries, extents[1]) == want);
  positions[rng() % positions.size()] = rng() % 2 ? -1 : entries + 1;
  CHECK(CountIfCanonical(positions.data(), extents[0], columns.data(), entries, extents[1]) == -1);
}

// Counting and finding agree, for a matrix and for its transpose, and each entry has one place.
void CheckRuns() {
  int extents[] = {1 + int(rng() % 40), 1 + int(rng() % 40)}, percent = rng() % 100;
  std::vector<bool> stored(extents[0] * extents[1]);
  RunCounter counter(extents[0], extents[1]);
  for (size_t at = 0; at < stored.size(); ++at)
    if ((stored[at] = int(rng() % 100) < percent)) counter.Add(at / extents[1], at % extents[1]);
  auto [a, b, c, d] = counter.counts;
  int64_t counts[2][2] = {{a, b}, {c, d}};
  for (int turned : {0, 1}) {
    int height = extents[turned], width = extents[!turned];
    Ints positions{0}, rows, columns;
    for (int r = 0; r < height; ++r, positions.push_back(columns.size()))
      for (int k = 0; k < width; ++k)
        if (stored[turned ? k * height + r : r * width + k]) rows.push_back(r), columns.push_back(k);
    for (int diagonal : {0, 1}) {
      int64_t count = counts[turned][diagonal], lines = diagonal ? (height + 7) / 8 : height;
      Ints firsts(lines + 1), starts(count), order(count * kRunLength), visits(columns.size());
      Runs out{count, firsts.data(), starts.data(), order.data()};
      CHECK(FindRuns(positions.data(), columns.data(), height, width, diagonal, out));
      CHECK(firsts.back() == count);
      for (int line = 0; line < lines; ++line)
        for (int at = 8 * firsts[line]; at < 8 * firsts[line + 1]; ++at)
          if (int e = order[at]; e >= 0 && ++visits[e]) {
            CHECK(rows[e] == (diagonal ? 8 * line + at % 8 : line));
            CHECK(columns[e] == starts[at / 8] + at % 8 - 7 * diagonal);
          }
      CHECK(visits == Ints(columns.size(), 1));
      if (out.capacity-- > 0)
        CHECK(!FindRuns(positions.data(), columns.data(), height, width, diagonal, out));
    }
  }
}

// Row r has the columns of clique r % cliques, or, if that is already a good order, of r / size.
void CheckRowOrder(bool is_good) {
  int cliques = 3 + rng() % 20, size = 4 + rng() % 8, height = cliques * size;
  Ints positions{0}, columns, order(height + 1), given(height + 1);
  for (int row = 0; row < height; ++row) {
    int clique = is_good ? row / size : row % cliques;
    for (int n = 0; n < size; ++n) columns.push_back(clique * size + n);
    positions.push_back(columns.size());
  }
  positions.push_back(columns.size());  // an empty row
  std::iota(given.begin(), given.end(), 0);
  RowOrderer(positions.data(), columns.data(), height + 1, height).Run(size, order.data());
  CHECK(std::is_permutation(order.begin(), order.end(), given.begin()));
  CHECK((order == given) == is_good);
  for (int n = 0; n < height; ++n) CHECK(columns[order[n] * size] == n / size * size);
}

void CheckSortRow() {
  Ints want(rng() % 300), got(want.size());
  int32_t gap = 1 << rng() % 12, last = 0;
  for (int32_t& x : want) x = last += 1 + rng() % gap;
  Ints shuffled = want;
  std::shuffle(shuffled.begin(), shuffled.end(), rng);
  SortRow(shuffled.data(), got.data(), got.size());
  CHECK(got == want);
}

void CheckRanking() {
  int count = rng() % 200, first = count / 3, most = 1 + rng() % 150;
  Ints narrow = Draw(count, 9, 5), order(count), want;
  std::vector<uint64_t> wide(count);
  auto stay = std::make_unique<bool[]>(count);
  for (int e = 0; e < count; ++e) wide[e] = uint64_t(rng() % 3) << rng() % 64, stay[e] = rng() % 4;
  std::vector<Key> keys{{narrow.data(), false, 0}, {wide.data(), true, 0}};
  if (rng() % 2) std::swap(keys[0], keys[1]);
  if (rng() % 2) keys.pop_back();
  for (int e = first; e < count; ++e)
    if (stay[e]) want.push_back(e);
  for (auto key = keys.rbegin(); key != keys.rend(); ++key)
    std::stable_sort(want.begin(), want.end(), [&](int a, int b) { return (*key)[a] < (*key)[b]; });
  CHECK(size_t(RowRanker(keys, stay.get(), most)(first, count, order.data())) == want.size());
  want.resize(std::min<size_t>(most, want.size()));
  CHECK(std::equal(want.begin(), want.end(), order.begin() + first));
}

void CheckChunks() {
  std::vector<char> array(1 + rng() % 50, 1), chunk(1 + rng() % 20, 2);
  int start = int(rng() % 80) - 10, length = array.size();
  ReadChunk(array.data(), length, start, chunk.data(), chunk.size());
  for (int n = 0; n < int(chunk.size()); ++n) CHECK(chunk[n] == (start >= 0 && start + n < length));
  WriteChunk(array.data(), length, start, chunk.data(), chunk.size());
  Ints places = Draw(chunk.size(), length, 30);
  std::fill(chunk.begin(), chunk.end(), 1);
  PutRows(array.data(), length, places.data(), chunk.data(), chunk.size(), 1, std::plus());
  for (int n = 0; n < length; ++n) CHECK(array[n] == 1 + std::count(places.begin(), places.end(), n));
}

// Several threads run calls whose sources differ in one byte, which no sketch sees.
void CheckMemo(Memo* memo, int thread) {
  for (int round = 0; round < 300; ++round) {
    std::string source(300 << 10, 0);
    source[5] = (round / 4 + thread) % 3;
    uint32_t number = sessions.Open(thread);
    auto session = sessions.Find(number);
    auto equal = [](const char* kept, std::string_view x) { return x.compare(0, x.size(), kept, x.size()) == 0; };
    if (auto entry = memo->Find(round % 2, {source}, equal)) {
      (*session)[2] = entry->results[0];
    } else {
      *((*session)[2] = Block::Of(300 << 10))->data() = source[5];
      memo->Offer({0, round % 2, memo->NewSerial(), nullptr, {}, {(*session)[2]}}, {source});
    }
    CHECK(*(*session)[2]->data() == source[5]);
    if (round % 2) sessions.Close(number);
    else sessions.Abandon(thread);
    CHECK(!sessions.Find(number));
  }
}

struct Pool {
  void Schedule(std::function<void()> job) {
    std::lock_guard lock(mutex);
    threads.emplace_back(job);
  }
  ~Pool() {
    for (std::thread& thread : threads) thread.join();
  }
  std::mutex mutex;
  std::vector<std::thread> threads;
};

void CheckTasks(Pool* pool) {
  for (int tasks = 1; tasks < 150; ++tasks) {
    Ints done(tasks);
    RunTasks(*pool, tasks, 3, [&] {
      auto* scratch = static_cast<int32_t*>(Arena::OfThisThread().Reserve(4 * tasks));
      return [&, scratch](int64_t task) { done[task] += scratch[task] = 1; };
    });
    CHECK(done == Ints(tasks, 1));
  }
}

// Each job is either run once or taken back, and the helper is at hand for the next.
void CheckRecall() {
  Mailbox box;
  std::thread helper([&] { box.Spin(1, Clock::now() + std::chrono::hours(1)); });
  SpinWhile([&] { return !box.HasHelper(); });
  static int runs;
  auto count = [](const Mailbox::Job&, int64_t) { ++runs; };
  for (int round = 0; runs < 100; ++round) {
    int before = runs;
    Mailbox::Job job{count, nullptr, nullptr, std::chrono::minutes(1)};
    CHECK(box.Post(job));
    if (round % 2) std::this_thread::yield();
    box.Recall(job);
    CHECK(box.HasHelper() && runs - before <= 1);
  }
  Mailbox::Job last{count, nullptr, nullptr, Patience{0}};
  CHECK(box.Post(last));
  helper.join();
  CHECK(!box.Post(last));
}

void CheckSuccession() {
  CHECK(!InQuickSuccession());
  ExpectNextCall(std::chrono::seconds(10));
  CHECK(InQuickSuccession());
  ExpectNextCall(Patience{0});
}

void CheckPackStrip() {
  int rows = 1 + rng() % kStripRows, width = 1 + rng() % 50;
  Ints positions{0}, columns;
  std::map<std::pair<int, int>, int> places;
  for (int row = 0; row < rows; positions.push_back(columns.size()), ++row)
    for (int column = width - 1; column >= 0; --column)
      if (rng() % 2) places[{column, row}] = columns.size(), columns.push_back(column);
  std::vector<uint16_t> words(width);
  Ints order(columns.size());
  PackStrip(positions.data(), rows, columns.data(), width, words.data(), order.data());
  int n = 0;
  for (auto [at, place] : places) CHECK(order[n++] == place && words[at.first] >> at.second & 1);
}

void CheckControlGroups(const std::string& root) {
  auto write = [&](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  CHECK(WithinQuotas(64, root) == 64);
  write("/proc/self/cgroup", "0::/pod/box\n");
  write("/sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  CHECK(WithinQuotas(64, root) == 64);
  write("/sys/fs/cgroup/cpu.max", "850000 100000\n");
  CHECK(WithinQuotas(64, root) == 8 && WithinQuotas(4, root) == 4);
  write("/sys/fs/cgroup/pod/cpu.max", "200000 100000\n");
  CHECK(WithinQuotas(64, root) == 2);
  write("/proc/self/cgroup", "5:memory:/\n4:cpu,cpuacct:/\n");
  write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  CHECK(WithinQuotas(64, root) == 64);
  write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  CHECK(WithinQuotas(64, root) == 1);

  write("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n");
  CHECK(MeasureMemory(root).free == 4000 * 1024 && MeasureMemory(root).limit > 1e8);
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "3000000\n");
  write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "2500000\n");
  write("/sys/fs/cgroup/memory/memory.stat", "inactive_file 7\ntotal_inactive_file 500000\n");
  CHECK(MeasureMemory(root).limit == 3000000 && MeasureMemory(root).free == 1000000);
  write("/proc/self/cgroup", "0::/pod/box\n");
  write("/sys/fs/cgroup/pod/box/memory.max", "max\n");
  write("/sys/fs/cgroup/pod/memory.max", "2000000\n");
  write("/sys/fs/cgroup/pod/memory.current", "1900000\n");
  write("/sys/fs/cgroup/pod/memory.stat", "anon 1000000\ninactive_file 200000\nactive_file 100000\n");
  CHECK(MeasureMemory(root).limit == 2000000 && MeasureMemory(root).free == 400000);
}

int main(int, char** arguments) {
  CheckControlGroups(arguments[0] + std::string("-root"));
  CheckSuccession();
  CheckRecall();
  for (int round = 0; round < 1500; ++round) CheckIndices(round % 3 * round % 60);
  for (int round = 0; round < 3000; ++round) CheckPairs(round % 3);
  for (int round = 0; round < 300; ++round) CheckExpand(round % 2);
  for (int round = 0; round < 9000; ++round) CheckCountIfCanonical(round % 2 * 9);
  for (int round = 0; round < 300; ++round) CheckRuns();
  for (int round = 0; round < 100; ++round) CheckLayers();
  for (int round = 0; round < 100; ++round) CheckRowOrder(round % 2);
  for (int round = 0; round < 500; ++round) CheckSortRow(), CheckPackStrip();
  for (int round = 0; round < 2000; ++round) CheckRanking(), CheckChunks();
  {
    Memo memo;
    memo.Limit(1 << 20);
    std::vector<std::thread> callers;
    for (int n = 0; n < 3; ++n) callers.emplace_back(CheckMemo, &memo, n);
    for (std::thread& caller : callers) caller.join();
    CHECK(held_bytes > 0 && held_bytes <= 1 << 20);
  }
  CHECK(held_bytes == 0);
  {
    Pool pool;
    std::vector<std::thread> callers;
    for (int n = 0; n < 4; ++n) callers.emplace_back(CheckTasks, &pool);
    for (std::thread& caller : callers) caller.join();
  }
  std::puts("ok");
}
