// The macros and the error handling that all FFI handlers share.
#pragma once

#include <new>

#include "store/sessions.h"
#include "xla/ffi/api/ffi.h"

#define SPARSE_JIT_EXPORT extern "C" __attribute__((visibility("default")))

#define SPARSE_JIT_HANDLER(name, function, binding)                                     \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name##_bound, function, xla::ffi::Ffi::Bind().binding); \
  SPARSE_JIT_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) {                     \
    return AbandonIfFailed(frame, name##_bound(frame));                                 \
  }

namespace sparse_jit {

namespace ffi = xla::ffi;

// An error ends the whole program, so the arrays that are held for it must be released now.
inline XLA_FFI_Error* AbandonIfFailed(XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  if (!error || frame->stage != XLA_FFI_ExecutionStage_EXECUTE) return error;
  ffi::DiagnosticEngine unread;
  if (auto run = ffi::CtxDecoding<ffi::RunId>::Decode(frame->api, frame->ctx, unread))
    sessions.Abandon(run->run_id);
  return error;
}

inline ffi::Error OutOfMemory() {
  return {ffi::ErrorCode::kResourceExhausted,
          "sparse_jit: out of memory for a kernel's scratch. Free some, or split the operands."};
}

// Runs `body`, and turns `bad_alloc` into an error, since no exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

}  // namespace sparse_jit
