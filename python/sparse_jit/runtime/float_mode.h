// How a thread rounds, and whether it flushes denormals.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace sparse_jit {

struct FloatMode {
#ifdef __x86_64__
  // <cfenv> would also save the x87 unit, which kernels never use. That takes 0.3 µs a call.
  unsigned state;

  static FloatMode Current() { return {_mm_getcsr()}; }
  void Adopt() const { _mm_setcsr(state); }
#else
  std::fenv_t state;

  static FloatMode Current() {
    FloatMode mode;
    std::fegetenv(&mode.state);
    return mode;
  }
  void Adopt() const { std::fesetenv(&state); }
#endif
};

}  // namespace sparse_jit
