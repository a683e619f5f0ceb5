// What the handlers share.
#pragma once

#include <new>

#include "xla/ffi/api/ffi.h"

#define SPARSE_JIT_EXPORT extern "C" __attribute__((visibility("default")))

#define SPARSE_JIT_HANDLER(name, function, binding)               \
  SPARSE_JIT_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, xla::ffi::Ffi::Bind().binding)

namespace sparse_jit {

namespace ffi = xla::ffi;

inline ffi::Error OutOfMemory() {
  return {ffi::ErrorCode::kResourceExhausted,
          "sparse_jit: out of memory for a kernel's scratch. Free some, or split the operands."};
}

// No exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

}  // namespace sparse_jit
