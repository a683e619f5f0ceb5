// The custom calls for arrays that the runtime holds. `backend/store.py` says what each is for.
#include "team.h"  // first, as Python asks

#include <functional>
#include <string>

#include "exports.h"
#include "memory_limits.h"
#include "store/chunks.h"
#include "store/memo.h"

namespace sparse_jit {
namespace {

using Token = ffi::BufferR0<ffi::U32>;
using NextToken = ffi::ResultBufferR0<ffi::U32>;
using Numbers = ffi::Span<const int64_t>;

constexpr int64_t kMostEntries = (int64_t{1} << 31) - 2;
// Below this many bytes, free memory is not measured. Above, reading /proc takes negligible time.
constexpr int64_t kLeastMeasured = 256 << 20;

Memo& memo = *new Memo;

struct Handlers {
  std::mutex mutex;
  std::unordered_map<int64_t, XLA_FFI_Handler*> by_key;
};
Handlers& handlers = *new Handlers;

// Runs a step of the token's session, and passes the token on.
template <typename Step>
ffi::Error InSession(Token token, NextToken next, Step step) {
  auto session = sessions.Find(*next->typed_data() = *token.typed_data());
  if (!session) return {ffi::ErrorCode::kAborted, "sparse_jit: another step of this call failed"};
  return Guarded([&] { return step(*session); });
}

ffi::Error Open(ffi::RunId run, NextToken token) {
  return Guarded([&] {
    *token->typed_data() = sessions.Open(run.run_id);
    return ffi::Error::Success();
  });
}

ffi::Error Close(Token token, NextToken next) {
  sessions.Close(*next->typed_data() = *token.typed_data());
  return ffi::Error::Success();
}

// Allocates a block only if that much memory is free. The system may grant memory that it cannot
// back, and then kill the process for touching it.
std::shared_ptr<Block> IfThereIsRoom(int64_t bytes) {
  return bytes < kLeastMeasured || bytes < MeasureMemory().free ? Block::Of(bytes) : nullptr;
}

ffi::Error Allocate(Token token, ffi::BufferR0<ffi::S64> length, NextToken next, Numbers slots,
                    Numbers row_bytes, std::string_view where) {
  int64_t rows = *length.typed_data();
  auto refusal = [&](std::string why) {
    std::string count = std::to_string(rows);
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "sparse_jit: " + std::string(where) + " gives at least " + count +
                          " entries, more than " + why + ". Split the operands, as by rows.");
  };
  if (rows < 0 || rows > kMostEntries) return refusal("an array can have");
  return InSession(token, next, [&](Session& session) {
    for (size_t n = 0; n < slots.size(); ++n) {
      auto& block = session[slots[n]] = IfThereIsRoom(rows * row_bytes[n]);
      if (!block) memo.Clear(), spares.Clear(), block = IfThereIsRoom(rows * row_bytes[n]);
      if (!block) return refusal("fit in the memory that is left");
    }
    return ffi::Error::Success();
  });
}

ffi::Error Assign(Token token, NextToken next, Numbers targets, Numbers sources) {
  return InSession(token, next, [&](Session& session) {
    Blocks moved;
    for (int64_t source : sources) moved.push_back(source < 0 ? nullptr : session[source]);
    for (size_t n = 0; n < moved.size(); ++n) session[targets[n]] = std::move(moved[n]);
    return ffi::Error::Success();
  });
}

Memo::Contents ContentsOf(ffi::RemainingArgs buffers) {
  Memo::Contents contents;
  for (size_t n = 0; n < buffers.size(); ++n) {
    ffi::AnyBuffer buffer = *buffers.get<ffi::AnyBuffer>(n);
    contents.emplace_back(static_cast<const char*>(buffer.untyped_data()), buffer.size_bytes());
  }
  return contents;
}

ffi::Error Recall(ffi::ThreadPool pool, Token token, ffi::RemainingArgs sources, NextToken next,
                  ffi::ResultBufferR0<ffi::PRED> found, ffi::ResultBufferR0<ffi::S64> serial,
                  int64_t work, Numbers slots) {
  auto equal = [&](const char* kept, std::string_view given) {
    // Comparing this many bytes takes about as long as the work on one entry does elsewhere.
    constexpr int64_t kUnit = 8;
    int64_t size = given.size();
    return InSharesOn(pool, (size + kUnit - 1) / kUnit, [&](int64_t first, int64_t end) {
      int64_t start = first * kUnit, stop = std::min(end * kUnit, size);
      return std::memcmp(kept + start, given.data() + start, stop - start) == 0;
    });
  };
  return InSession(token, next, [&](Session& session) {
    auto entry = memo.Find(work, ContentsOf(sources), equal);
    *serial->typed_data() = entry ? entry->serial : memo.NewSerial();
    if ((*found->typed_data() = entry != nullptr))
      for (size_t n = 0; n < slots.size(); ++n) session[slots[n]] = entry->results[n];
    return ffi::Error::Success();
  });
}

ffi::Error Remember(Token token, ffi::BufferR0<ffi::S64> serial, ffi::RemainingArgs sources,
                    NextToken next, int64_t work, Numbers slots, int64_t values) {
  return InSession(token, next, [&](Session& session) {
    Memo::Contents contents = ContentsOf(sources);
    const void* owner = values < 0 ? nullptr : contents[values].data();
    Memo::Entry entry{0, work, *serial.typed_data(), owner, {}, {}};
    for (int64_t slot : slots) entry.results.push_back(session[slot]);
    memo.Offer(std::move(entry), contents);
    return ffi::Error::Success();
  });
}

char* BytesOf(const ffi::AnyBuffer& buffer) { return static_cast<char*>(buffer.untyped_data()); }

int64_t RowBytes(const ffi::AnyBuffer& chunk) {
  return chunk.size_bytes() / std::max<int64_t>(chunk.dimensions().front(), 1);
}

ffi::Error Read(ffi::AnyBuffer array, ffi::BufferR0<ffi::S32> row,
                ffi::Result<ffi::AnyBuffer> chunk) {
  ReadChunk(BytesOf(array), array.size_bytes(), *row.typed_data() * RowBytes(*chunk),
            BytesOf(*chunk), chunk->size_bytes());
  return ffi::Error::Success();
}

ffi::Error Write(ffi::AnyBuffer chunk, ffi::BufferR0<ffi::S32> row,
                 ffi::Result<ffi::AnyBuffer> array) {
  WriteChunk(BytesOf(*array), array->size_bytes(), *row.typed_data() * RowBytes(chunk),
             BytesOf(chunk), chunk.size_bytes());
  return ffi::Error::Success();
}

ffi::Error Put(ffi::AnyBuffer rows, ffi::Buffer<ffi::S32> places, ffi::Result<ffi::AnyBuffer> array,
               int64_t adds) {
  auto put = [&](auto number, auto combine) {
    using Number = decltype(number);
    PutRows(static_cast<Number*>(array->untyped_data()), array->dimensions().front(),
            places.typed_data(), static_cast<const Number*>(rows.untyped_data()),
            places.element_count(), RowBytes(rows) / sizeof(Number), combine);
    return ffi::Error::Success();
  };
  auto in_words = [&](auto combine) {
    size_t bytes = ffi::ByteWidth(rows.element_type());
    if (bytes <= 2) return bytes == 1 ? put(uint8_t(), combine) : put(uint16_t(), combine);
    return bytes == 4 ? put(uint32_t(), combine) : put(uint64_t(), combine);
  };
  if (!adds) return in_words([](auto, auto number) { return number; });
  switch (rows.element_type()) {
    case ffi::F32: case ffi::C64: return put(float(), std::plus());
    case ffi::F64: case ffi::C128: return put(double(), std::plus());
    default: return in_words(std::plus());  // Integers wrap around.
  }
}

// The buffers of a call, with held arrays in the places of their empty stand-ins.
class Substituted {
 public:
  Substituted(Session& session, void** given, const int64_t* slots, int64_t count)
      : buffers_(count), dimensions_(count), pointers_(given, given + count) {
    for (int64_t n = 0; n < count; ++n) {
      if (slots[n] < 0) continue;
      XLA_FFI_Buffer& buffer = buffers_[n] = *static_cast<XLA_FFI_Buffer*>(given[n]);
      std::vector<int64_t>& shape = dimensions_[n] = {buffer.dims, buffer.dims + buffer.rank};
      int64_t row_bytes = ffi::ByteWidth(ffi::DataType(buffer.dtype));
      for (size_t axis = 1; axis < shape.size(); ++axis) row_bytes *= shape[axis];
      const Block& block = *session[slots[n]];
      shape[0] = block.bytes() / std::max<int64_t>(row_bytes, 1);
      buffer.data = block.data(), buffer.dims = shape.data(), pointers_[n] = &buffer;
    }
  }

  void** pointers() { return pointers_.data(); }

 private:
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<std::vector<int64_t>> dimensions_;
  std::vector<void*> pointers_;
};

ffi::Error Refuse(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return {ffi::ErrorCode::kAborted,
          "sparse_jit: another step of this call failed, or it was compiled in another process"};
}

template <typename Number>
Number* NumbersOf(void* buffer) {
  return static_cast<Number*>(static_cast<XLA_FFI_Buffer*>(buffer)->data);
}

}  // namespace

SPARSE_JIT_HANDLER(sparse_jit_refuse, Refuse, RemainingArgs().RemainingRets().Attrs());

// Calls another handler. The last operands are the token and a directory, which has the handler's
// key and then the slot of each of its buffers. The last result is the token again.
SPARSE_JIT_EXPORT XLA_FFI_Error* sparse_jit_with_held(XLA_FFI_CallFrame* frame) {
  // XLA asks for the version of the interface in a call without buffers.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata)
    return sparse_jit_refuse(frame);
  XLA_FFI_CallFrame inner = *frame;
  int64_t operands = inner.args.size -= 2, results = inner.rets.size -= 1;
  uint32_t token = *NumbersOf<uint32_t>(frame->args.args[operands]);
  *NumbersOf<uint32_t>(frame->rets.rets[results]) = token;
  const int64_t* directory = NumbersOf<int64_t>(frame->args.args[operands + 1]);
  auto session = sessions.Find(token);
  std::unique_lock lock(handlers.mutex);
  auto found = handlers.by_key.find(directory[0]);
  XLA_FFI_Handler* handler = found == handlers.by_key.end() ? nullptr : found->second;
  lock.unlock();
  if (!session || !handler) return sparse_jit_refuse(frame);
  try {
    Substituted args(*session, frame->args.args, directory + 1, operands);
    Substituted rets(*session, frame->rets.rets, directory + 1 + operands, results);
    inner.args.args = args.pointers(), inner.rets.rets = rets.pointers();
    return AbandonIfFailed(frame, handler(&inner));
  } catch (const std::bad_alloc&) {
    return sparse_jit_refuse(frame);
  }
}

SPARSE_JIT_HANDLER(sparse_jit_open, Open, Ctx<ffi::RunId>().Ret<Token>());
SPARSE_JIT_HANDLER(sparse_jit_close, Close, Arg<Token>().Ret<Token>());
SPARSE_JIT_HANDLER(sparse_jit_allocate, Allocate,
                   Arg<Token>().Arg<ffi::BufferR0<ffi::S64>>().Ret<Token>().Attr<Numbers>("slots")
                       .Attr<Numbers>("row_bytes").Attr<std::string_view>("where"));
SPARSE_JIT_HANDLER(sparse_jit_assign, Assign,
                   Arg<Token>().Ret<Token>().Attr<Numbers>("targets").Attr<Numbers>("sources"));
SPARSE_JIT_HANDLER(sparse_jit_recall, Recall,
                   Ctx<ffi::ThreadPool>().Arg<Token>().RemainingArgs().Ret<Token>()
                       .Ret<ffi::BufferR0<ffi::PRED>>().Ret<ffi::BufferR0<ffi::S64>>()
                       .Attr<int64_t>("work").Attr<Numbers>("slots"));
SPARSE_JIT_HANDLER(sparse_jit_remember, Remember,
                   Arg<Token>().Arg<ffi::BufferR0<ffi::S64>>().RemainingArgs().Ret<Token>()
                       .Attr<int64_t>("work").Attr<Numbers>("slots").Attr<int64_t>("values"));
SPARSE_JIT_HANDLER(sparse_jit_read, Read,
                   Arg<ffi::AnyBuffer>().Arg<ffi::BufferR0<ffi::S32>>().Ret<ffi::AnyBuffer>());
SPARSE_JIT_HANDLER(sparse_jit_write, Write,
                   Arg<ffi::AnyBuffer>().Arg<ffi::BufferR0<ffi::S32>>().Ret<ffi::AnyBuffer>());
SPARSE_JIT_HANDLER(sparse_jit_put, Put,
                   Arg<ffi::AnyBuffer>().Arg<ffi::Buffer<ffi::S32>>().Ret<ffi::AnyBuffer>()
                       .Attr<int64_t>("adds"));

SPARSE_JIT_EXPORT void sparse_jit_register_handler(int64_t key, XLA_FFI_Handler* handler) {
  std::lock_guard lock(handlers.mutex);
  handlers.by_key[key] = handler;
}

SPARSE_JIT_EXPORT void sparse_jit_limit_conversions(int64_t bytes) { memo.Limit(bytes); }
SPARSE_JIT_EXPORT void sparse_jit_forget_conversions() { memo.Clear(), spares.Clear(); }
SPARSE_JIT_EXPORT void sparse_jit_forget_work(int64_t work) { memo.Forget(work); }

// Reports the bytes that are held now, and their peak since this was last asked.
SPARSE_JIT_EXPORT void sparse_jit_held_bytes(int64_t* bytes) {
  bytes[0] = held_bytes, bytes[1] = held_peak_bytes.exchange(bytes[0]);
}

}  // namespace sparse_jit
