// Eigen's dense blocks go to SciPy's BLAS, which has threads and kernels for this CPU. SciPy's
// routines are known only at run time, so Eigen links against the functions here, which forward
// each call.
#pragma once

#define EIGEN_USE_BLAS
#define EIGEN_MPL2_ONLY
#include <Eigen/Core>

namespace sparse_jit {

inline void* blas_routines[6];  // in the order of `_ROUTINES` in `__init__.py`

template <typename... Pointers>
int CallBlas(int routine, Pointers... arguments) {
  reinterpret_cast<void (*)(Pointers...)>(blas_routines[routine])(arguments...);
  return 0;
}

}  // namespace sparse_jit

#define SPARSE_JIT_GEMM(name, routine)                                                           \
  extern "C" __attribute__((visibility("hidden"))) int name(                                     \
      const char* ta, const char* tb, const int* m, const int* n, const int* k,                  \
      const double* alpha, const double* a, const int* lda, const double* b, const int* ldb,     \
      const double* beta, double* c, const int* ldc) {                                           \
    return sparse_jit::CallBlas(routine, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);  \
  }
#define SPARSE_JIT_GEMV(name, routine)                                                           \
  extern "C" __attribute__((visibility("hidden"))) int name(                                     \
      const char* t, const int* m, const int* n, const double* alpha, const double* a,           \
      const int* lda, const double* x, const int* dx, const double* beta, double* y,             \
      const int* dy) {                                                                           \
    return sparse_jit::CallBlas(routine, t, m, n, alpha, a, lda, x, dx, beta, y, dy);            \
  }
#define SPARSE_JIT_TRSM(name, routine)                                                           \
  extern "C" __attribute__((visibility("hidden"))) int name(                                     \
      const char* side, const char* half, const char* t, const char* unit, const int* m,         \
      const int* n, const double* alpha, const double* a, const int* lda, double* b,             \
      const int* ldb) {                                                                          \
    return sparse_jit::CallBlas(routine, side, half, t, unit, m, n, alpha, a, lda, b, ldb);      \
  }

SPARSE_JIT_GEMM(dgemm_, 0)
SPARSE_JIT_GEMM(zgemm_, 1)
SPARSE_JIT_GEMV(dgemv_, 2)
SPARSE_JIT_GEMV(zgemv_, 3)
SPARSE_JIT_TRSM(dtrsm_, 4)
SPARSE_JIT_TRSM(ztrsm_, 5)
