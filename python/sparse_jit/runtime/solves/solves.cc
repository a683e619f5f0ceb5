// The custom calls for direct solves. `backend/solves.py` says what each is for.
#include <complex>
#include <cstdio>
#include <cstring>

#include "../exports.h"
#include "blas.h"
#include "inverse.h"

namespace sparse_jit {
namespace {

using In = ffi::Buffer<ffi::S32>;
using Any = ffi::AnyBuffer;
using Out = ffi::Result<Any>;

Cache& cache = *new Cache;  // never destroyed, since XLA's threads may outlive static destructors

constexpr int64_t kColumnsAtOnce = 16;

template <typename... Numbers>
ffi::Error Failure(ffi::ErrorCode code, const char* cause, Numbers... numbers) {
  char text[256];
  std::snprintf(text, sizeof text, cause, numbers...);
  return {code, std::string("sparse_jit: ") + text +
                    " Solve by iteration, as in jax.scipy.sparse.linalg.gmres(lambda v: A @ v, b)."};
}

// Calls `body` with a number of the buffer's type, and one of the type that it is computed in.
template <typename Body>
ffi::Error WithTypes(const Any& values, Body body) {
  return Guarded([&] {
    try {
      switch (values.element_type()) {
        case ffi::F32: body(float(), double()); break;
        case ffi::F64: body(double(), double()); break;
        case ffi::C64: body(std::complex<float>(), std::complex<double>()); break;
        default: body(std::complex<double>(), std::complex<double>());
      }
    } catch (TooMuchFill fill) {
      return Failure(ffi::ErrorCode::kResourceExhausted,
                     "this matrix's factors would take more than %.2f GB, and there is memory for "
                     "only %.2f GB of them.", fill.needed / 1e9, fill.allowed / 1e9);
    } catch (Unstable found) {
      return Failure(ffi::ErrorCode::kFailedPrecondition,
                     "this matrix has no stable factors in any order that was tried. The least "
                     "backward error was %.1e.", found.error);
    } catch (const std::runtime_error& error) {
      return ffi::Error(ffi::ErrorCode::kUnavailable, std::string("sparse_jit: ") + error.what());
    }
    return ffi::Error::Success();
  });
}

template <typename Given>
auto Columns(const Any& buffer, int64_t first, int64_t rows, int64_t columns) {
  return Eigen::Map<Eigen::Matrix<Given, Eigen::Dynamic, Eigen::Dynamic>>(
      static_cast<Given*>(buffer.untyped_data()) + first, rows, columns);
}

// Square matrices in compressed rows, one below the other.
struct Stack {
  In positions, columns;
  Any values;
  int64_t size, is_hermitian;

  int64_t Count() const { return (positions.element_count() - 1) / size; }

  template <typename Given, typename Scalar>
  Solver<Scalar> SolverOf(int64_t member) const {
    const int32_t* at = positions.typed_data() + member * size;
    Rows rows{at, columns.typed_data() + at[0], int32_t(size)};
    auto numbers = Columns<Given>(values, at[0], rows.count(), 1).template cast<Scalar>();
    return {cache, columns.typed_data(), rows, numbers, bool(is_hermitian), Eigen::NumTraits<Given>::epsilon()};
  }
};

ffi::Error SolveCall(In positions, In columns, Any values, Any right, Out solution, int64_t size,
                     int64_t is_hermitian, int64_t is_transposed) {
  Stack stack{positions, columns, values, size, is_hermitian};
  int64_t count = right.element_count() / (stack.Count() * size);
  return WithTypes(values, [&](auto given, auto scalar) {
    using Given = decltype(given);
    using Scalar = decltype(scalar);
    for (int64_t member = 0; member < stack.Count(); ++member) {
      auto solver = stack.SolverOf<Given, Scalar>(member);
      for (int64_t n = 0; n < count; n += kColumnsAtOnce) {
        int64_t first = (member * count + n) * size, width = std::min(kColumnsAtOnce, count - n);
        auto b = Columns<Given>(right, first, size, width).template cast<Scalar>();
        Columns<Given>(*solution, first, size, width) =
            solver.Solve(b, is_transposed).template cast<Given>();
      }
    }
  });
}

ffi::Error DeterminantCall(In positions, In columns, Any values, Out pairs, int64_t size,
                           int64_t is_hermitian) {
  Stack stack{positions, columns, values, size, is_hermitian};
  return WithTypes(values, [&](auto given, auto scalar) {
    using Given = decltype(given);
    for (int64_t member = 0; member < stack.Count(); ++member) {
      auto [sign, logarithm] = stack.SolverOf<Given, decltype(scalar)>(member).AccurateFactors().LogDeterminant();
      Columns<Given>(*pairs, 2 * member, 2, 1) << Given(sign), Given(logarithm);
    }
  });
}

ffi::Error InverseCall(In positions, In columns, Any values, In starts, In wanted, Out elements,
                       int64_t size, int64_t is_hermitian) {
  Stack stack{positions, columns, values, size, is_hermitian};
  std::memset(elements->untyped_data(), 0, elements->size_bytes());
  return WithTypes(values, [&](auto given, auto scalar) {
    using Given = decltype(given);
    for (int64_t member = 0; member < stack.Count(); ++member) {
      auto solver = stack.SolverOf<Given, decltype(scalar)>(member);
      Inverse inverse(solver);
      const int32_t* at = starts.typed_data() + member * size;
      for (int32_t row = 0; row < size; ++row)
        for (int32_t e = at[row]; e < at[row + 1]; ++e)
          Columns<Given>(*elements, e, 1, 1)(0) = Given(inverse.At(row, wanted.typed_data()[e]));
    }
  });
}

ffi::Error SubstituteCall(In positions, In columns, Any values, Any right, Out solution,
                          int64_t size, int64_t is_lower) {
  int64_t members = (positions.element_count() - 1) / size;
  int64_t count = right.element_count() / (members * size);
  return WithTypes(values, [&](auto given, auto scalar) {
    using Given = decltype(given);
    using Scalar = decltype(scalar);
    typename Factors<Scalar>::Vector x(size);
    for (int64_t member = 0; member < members; ++member) {
      const int32_t* at = positions.typed_data() + member * size;
      Eigen::Map<const Eigen::SparseMatrix<Given, Eigen::RowMajor>> stored(
          size, size, at[size] - at[0], at, columns.typed_data(),
          static_cast<const Given*>(values.untyped_data()));
      const auto& triangle = stored.template cast<Scalar>();
      for (int64_t first = member * count * size; first < (member + 1) * count * size; first += size) {
        x = Columns<Given>(right, first, size, 1).template cast<Scalar>();
        if (is_lower) triangle.template triangularView<Eigen::Lower>().solveInPlace(x);
        else triangle.template triangularView<Eigen::Upper>().solveInPlace(x);
        Columns<Given>(*solution, first, size, 1) = x.template cast<Given>();
      }
    }
  });
}

}  // namespace

#define SPARSE_JIT_MATRIX Arg<In>().Arg<In>().Arg<Any>()
#define SPARSE_JIT_RESULT(flag) Ret<Any>().Attr<int64_t>("size").Attr<int64_t>(flag)
SPARSE_JIT_HANDLER(sparse_jit_solve, SolveCall,
                   SPARSE_JIT_MATRIX.Arg<Any>().SPARSE_JIT_RESULT("is_hermitian")
                       .Attr<int64_t>("is_transposed"));
SPARSE_JIT_HANDLER(sparse_jit_determinant, DeterminantCall,
                   SPARSE_JIT_MATRIX.SPARSE_JIT_RESULT("is_hermitian"));
SPARSE_JIT_HANDLER(sparse_jit_inverse_at, InverseCall,
                   SPARSE_JIT_MATRIX.Arg<In>().Arg<In>().SPARSE_JIT_RESULT("is_hermitian"));
SPARSE_JIT_HANDLER(sparse_jit_substitute, SubstituteCall,
                   SPARSE_JIT_MATRIX.Arg<Any>().SPARSE_JIT_RESULT("is_lower"));

SPARSE_JIT_EXPORT void sparse_jit_use_libraries(const char** command, int words, void** routines) {
  dissection_command.assign(command, command + words);
  std::copy_n(routines, std::size(blas_routines), blas_routines);
}

SPARSE_JIT_EXPORT void sparse_jit_release_factors(const void* owner) { cache.Release(owner); }

SPARSE_JIT_EXPORT void sparse_jit_release_all_factors() { cache.Clear(); }

SPARSE_JIT_EXPORT void sparse_jit_count_factorizations(int64_t* counts) {
  counts[0] = analyses, counts[1] = factorizations;
}

}  // namespace sparse_jit
