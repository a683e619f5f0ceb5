// Running a compiled kernel as a custom call, and the registry in which it is found.
#include "workers.h"  // first, as Python asks

#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "arena.h"
#include "exports.h"
#include "memory_limits.h"
#include "tasks.h"

namespace sparse_jit {
namespace {

// The ExecutionEngine's packed wrapper takes one pointer to each scalar argument.
using PackedFunction = void (*)(void**);

// A compiled kernel and the fields of its launch attribute. A slab is a range of its rows.
struct Kernel {
  PackedFunction function;
  int64_t rows;      // 0 if the loops cannot be divided
  // If set, all rows cost the same. Otherwise the first operand's positions give their costs.
  int64_t balanced;
  int64_t tiles;
  // A task takes this many rows at a time through all tiles. If 0, a task has one tile.
  int64_t band;
  int64_t interleaved;  // If set, the tiles write to the same cache lines.
  int64_t scratch_bytes, zeroed_bytes;
  int64_t parts;  // If not 0, this is the number of slabs, each with its own result and tiles.

  int64_t TasksPerSlab() const { return band ? 1 : tiles; }
};

// Kernels are keyed by content, since an address in the HLO would differ from process to process.
// The registry is never destroyed, since XLA's threads may outlive static destructors.
struct Registry {
  std::shared_mutex mutex;
  std::unordered_map<int64_t, Kernel> kernels;
};
Registry& registry = *new Registry;

struct Bytes {  // a memref<?xi8>, field by field
  void *allocated, *aligned;
  int64_t offset, size, stride;
  Bytes(void* data = nullptr, int64_t bytes = 0)
      : allocated(data), aligned(data), offset(0), size(bytes), stride(1) {}
};

constexpr size_t kMostBuffers = 16;
// With more tasks the workers finish more evenly, as long as each task is worth a thread. But a
// worker that takes over another's task may have to fill its scratch again.
constexpr int64_t kLeastTasksPerWorker = 8, kMostTasksPerWorker = 32, kLittleScratch = 32 << 10;
constexpr int64_t kRowCost = 4;        // in entries
// Aligned slabs keep transposes whole, and keep threads off each other's cache lines.
constexpr int64_t kRowAlignment = 16;

struct Call {
  int64_t threads;  // the threads that the call's work would keep busy
  Kernel kernel;
  Bytes buffers[kMostBuffers];
  size_t buffer_count = 0;
  int64_t slabs = 1;
  // This many slabs go through one tile before they go through the next.
  int64_t slabs_in_turn = 1;
  std::atomic<bool> out_of_memory{false}, out_of_bounds{false};

  explicit Call(int64_t threads) : threads(threads) {}

  bool Find(int64_t key) {
    std::shared_lock lock(registry.mutex);
    auto found = registry.kernels.find(key);
    if (found != registry.kernels.end()) kernel = found->second;
    return found != registry.kernels.end();
  }

  int64_t Tasks() const { return slabs * kernel.TasksPerSlab(); }

  // Chooses the slabs. A worker's share is some of the tiles or, if the tiles are interleaved, some
  // of the rows.
  void Divide(int64_t workers) {
    int64_t tasks = std::clamp(kernel.scratch_bytes > kLittleScratch ? 0 : threads,
                               workers * kLeastTasksPerWorker, workers * kMostTasksPerWorker);
    int64_t parts = kernel.interleaved ? std::min(workers, kernel.rows) : 1;
    int64_t wanted = (tasks - 1) / (parts * kernel.TasksPerSlab()) + 1;
    slabs_in_turn = std::min(wanted, kernel.rows / parts);
    slabs = parts * slabs_in_turn;
  }

  int64_t CostBefore(int64_t row) const {
    auto* positions = static_cast<const int32_t*>(buffers[0].aligned);
    return kernel.balanced ? row : positions[row] - positions[0] + kRowCost * row;
  }

  // Slabs hold equal numbers of entries, not of rows.
  int64_t FirstRow(int64_t slab) const {
    if (slab == 0 || slab == slabs) return slab ? kernel.rows : 0;
    int64_t wanted = CostBefore(kernel.rows) * slab / slabs, low = kernel.balanced ? wanted : 0;
    // This bisection has no branch to mispredict.
    for (int64_t left = kernel.balanced ? 0 : kernel.rows; left > 0; left /= 2)
      low += CostBefore(low + left / 2) < wanted ? (left + 1) / 2 : 0;
    return kernel.rows >= 2 * kRowAlignment * slabs ? low / kRowAlignment * kRowAlignment : low;
  }
};

class Worker {
 public:
  explicit Worker(Call& call) : call_(call) {
    const Kernel& kernel = call.kernel;
    scratch_ = {Arena::OfThisThread().Reserve(kernel.scratch_bytes), kernel.scratch_bytes};
    if (scratch_.aligned) std::memset(scratch_.aligned, 0, kernel.zeroed_bytes);
    else call.out_of_memory = true;
    for (int64_t* scalar : {&begin_, &end_, &tile_}) arguments_[count_++] = scalar;
    Add(scratch_);
    for (size_t n = 0; n < call.buffer_count; ++n) Add(call.buffers[n]);
  }
  Worker(const Worker&) = delete;

  ~Worker() {
    // The fence orders the stores that bypass the caches.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // A checked kernel sets the first byte.
    if (scratch_.aligned && *static_cast<char*>(scratch_.aligned)) call_.out_of_bounds = true;
    Arena::OfThisThread().Trim();
  }

  void operator()(int64_t task) {
    if (!scratch_.aligned) return;
    int64_t in_turn = call_.slabs_in_turn, tiles = call_.kernel.TasksPerSlab();
    int64_t slab = task / (in_turn * tiles) * in_turn + task % in_turn;
    tile_ = call_.kernel.parts ? task : task / in_turn % tiles;
    begin_ = slab == next_slab_ ? end_ : call_.FirstRow(slab);
    end_ = call_.FirstRow(next_slab_ = slab + 1);
    if (call_.kernel.band) RunBands();
    else call_.kernel.function(arguments_);
  }

 private:
  void RunBands() {
    for (int64_t last = end_; begin_ < last; begin_ = end_) {
      end_ = std::min(begin_ + call_.kernel.band, last);
      for (tile_ = 0; tile_ < call_.kernel.tiles; ++tile_) call_.kernel.function(arguments_);
    }
  }

  void Add(Bytes& b) {
    void* fields[] = {&b.allocated, &b.aligned, &b.offset, &b.size, &b.stride};
    for (void* field : fields) arguments_[count_++] = field;
  }

  Call& call_;
  Bytes scratch_;
  int64_t begin_, end_, tile_, next_slab_ = -1;
  void* arguments_[3 + 5 * (kMostBuffers + 1)];
  size_t count_ = 0;
};

ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets, int64_t key,
               int64_t threads) {
  Call call(threads);
  if (!call.Find(key))
    return {ffi::ErrorCode::kNotFound,
            "sparse_jit: this program's kernels were compiled in another process. "
            "Lower the function in this one before running it."};
  if (args.size() + rets.size() > kMostBuffers)
    return ffi::Error::Internal("sparse_jit: a kernel has too many buffers");
  auto add = [&](const ffi::AnyBuffer& buffer) {
    call.buffers[call.buffer_count++] = {buffer.untyped_data(), int64_t(buffer.size_bytes())};
  };
  for (size_t n = 0; n < args.size(); ++n) add(*args.get<ffi::AnyBuffer>(n));
  for (size_t n = 0; n < rets.size(); ++n) {
    ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(n);
    PreferHugePages(result.untyped_data(), result.size_bytes());
    add(result);
  }
  int64_t workers = Workers(pool, threads);
  if (call.kernel.parts) call.slabs = call.kernel.parts;
  else if (workers > 1 && call.kernel.rows > 1) call.Divide(workers);
  return Guarded([&] {
    RunTasks(pool, call.Tasks(), workers, [&] { return Worker(call); });
    if (call.out_of_memory) return OutOfMemory();
    if (call.out_of_bounds) return ffi::Error::Internal("sparse_jit: a kernel left its buffers");
    return ffi::Error::Success();
  });
}

ffi::Error LeaveBlank(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

SPARSE_JIT_HANDLER(sparse_jit_blank, LeaveBlank, RemainingRets());
SPARSE_JIT_HANDLER(sparse_jit_kernel, Run,
                   Ctx<ffi::ThreadPool>()
                       .RemainingArgs()
                       .RemainingRets()
                       .Attr<int64_t>("key")
                       .Attr<int64_t>("threads"));

SPARSE_JIT_EXPORT void sparse_jit_register(int64_t key, PackedFunction function,
                                           const int64_t* launch) {
  std::unique_lock lock(registry.mutex);
  registry.kernels[key] = {function,  launch[0], launch[1], launch[2],
                           launch[3], launch[4], launch[5], launch[6], launch[7]};
}

// Returns the most bytes that all arenas have held at once, since this was last asked.
SPARSE_JIT_EXPORT int64_t sparse_jit_arena_peak() { return arena_peak_bytes.exchange(arena_bytes); }

// Returns the most memory that this process may ever have, in bytes.
SPARSE_JIT_EXPORT int64_t sparse_jit_memory_limit() { return MeasureMemory().limit; }

}  // namespace sparse_jit
