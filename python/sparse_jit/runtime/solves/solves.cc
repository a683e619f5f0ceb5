// The custom calls for direct solves. `backend/solves.py` says what each is for.
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <complex>
#include <cstdio>
#include <cstring>

#include "../exports.h"
#include "blas.h"
#include "cache.h"
#include "inverse.h"

namespace sparse_jit {
namespace {

using In = ffi::Buffer<ffi::S32>;
using Any = ffi::AnyBuffer;
using Out = ffi::Result<Any>;

Cache& cache = *new Cache;  // never destroyed, since XLA's threads may outlive static destructors
std::atomic<int64_t> analyses{0}, factorizations{0};

constexpr int64_t kColumnsAtOnce = 16;
constexpr double kBytesPerEntry = 24;  // of one triangle: LU has two, and room to grow

struct TooMuchFill {
  double bytes;
};

double UsableBytes() {
  rlimit limit;
  getrlimit(RLIMIT_AS, &limit);
  double physical = double(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return std::min({physical / 2, double(limit.rlim_cur) / 2, kBytesPerEntry * (1 << 29)});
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
      char text[256];
      std::snprintf(text, sizeof text,
                    "sparse_jit: this matrix's factors would take more than %.1f GB, which is more "
                    "memory than they may have. Solve by iteration, as in "
                    "jax.scipy.sparse.linalg.gmres(lambda v: A @ v, b).", fill.bytes / 1e9);
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, text);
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
  std::shared_ptr<const Factors<Scalar>> FactorsOf(int64_t member) const {
    const int32_t* at = positions.typed_data() + member * size;
    const int32_t *own = columns.typed_data() + at[0], count = at[size] - at[0];
    constexpr bool is_complex = Eigen::NumTraits<Scalar>::IsComplex;
    typename Factors<Scalar>::Vector numbers =
        Columns<Given>(values, at[0], count, 1).template cast<Scalar>();
    auto has_pattern = [&](const Cache::Entry& entry) {
      const Analysis& other = *entry.analysis;
      return (other.method == Method::kCholesky) == is_hermitian &&
             std::equal(own, own + count, other.columns.begin(), other.columns.end()) &&
             std::equal(at, at + size + 1, other.positions.begin(), other.positions.end(),
                        [&](int32_t position, int32_t kept) { return position - at[0] == kept; });
    };
    auto factors_in = [](const Cache::Entry& entry) {
      return std::static_pointer_cast<const Factors<Scalar>>(entry.factors);
    };
    auto found = factors_in(cache.Find(columns.typed_data(), [&](const Cache::Entry& entry) {
      return entry.factors && entry.is_complex == is_complex && has_pattern(entry) &&
             !std::memcmp(factors_in(entry)->values.data(), numbers.data(), count * sizeof(Scalar));
    }));
    if (found) return found;

    Method method = is_hermitian ? Method::kCholesky : ChoosePivots(at, own, numbers.cwiseAbs());
    auto analysis = cache.Find(columns.typed_data(), [&](const Cache::Entry& entry) {
      return entry.analysis->method == method && has_pattern(entry);
    }).analysis;
    double per_entry = kBytesPerEntry * (1 + is_complex), most = UsableBytes() / per_entry;
    if (!analysis) {
      Ints from_zero(at, at + size + 1);
      for (int32_t& position : from_zero) position -= at[0];
      analysis = std::make_shared<Analysis>(from_zero, Ints(own, own + count), method, most);
      ++analyses;
    }
    if (analysis->fill.entries > most) throw TooMuchFill{analysis->fill.entries * per_entry};
    cache.MakeRoom();
    found = std::make_shared<Factors<Scalar>>(analysis, std::move(numbers));
    cache.Add({analysis, found, is_complex, found->Entries() * per_entry / 2, columns.typed_data()});
    ++factorizations;
    return found;
  }

  // The diagonal, if nearly all of it will do. An order for both axes then gives far less fill.
  Method ChoosePivots(const int32_t* at, const int32_t* own, const Eigen::VectorXd& sizes) const {
    int64_t weak = 0;
    for (int32_t row = 0; row < size; ++row) {
      double largest = 0, diagonal = 0;
      for (int32_t e = at[row] - at[0]; e < at[row + 1] - at[0]; ++e)
        largest = std::max(largest, sizes[e]), diagonal += own[e] == row ? sizes[e] : 0;
      weak += !(diagonal > kDiagonalThreshold * largest);
    }
    return weak * 20 <= size ? Method::kDiagonal : Method::kPartial;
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
      auto factors = stack.FactorsOf<Given, Scalar>(member);
      for (int64_t n = 0; n < count; n += kColumnsAtOnce) {
        int64_t first = (member * count + n) * size, width = std::min(kColumnsAtOnce, count - n);
        auto b = Columns<Given>(right, first, size, width).template cast<Scalar>();
        Columns<Given>(*solution, first, size, width) =
            factors->Solve(b, is_transposed).template cast<Given>();
      }
    }
  });
}

ffi::Error PivotsCall(In positions, In columns, Any values, Out pivots, int64_t size,
                      int64_t is_hermitian) {
  Stack stack{positions, columns, values, size, is_hermitian};
  return WithTypes(values, [&](auto given, auto scalar) {
    using Given = decltype(given);
    for (int64_t member = 0; member < stack.Count(); ++member)
      Columns<Given>(*pivots, member * size, size, 1) =
          stack.FactorsOf<Given, decltype(scalar)>(member)->Pivots().template cast<Given>();
  });
}

ffi::Error InverseCall(In positions, In columns, Any values, In starts, In wanted, Out elements,
                       int64_t size, int64_t is_hermitian) {
  Stack stack{positions, columns, values, size, is_hermitian};
  std::memset(elements->untyped_data(), 0, elements->size_bytes());
  return WithTypes(values, [&](auto given, auto scalar) {
    using Given = decltype(given);
    for (int64_t member = 0; member < stack.Count(); ++member) {
      auto factors = stack.FactorsOf<Given, decltype(scalar)>(member);
      Inverse inverse(*factors);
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
  std::memcpy(solution->untyped_data(), right.untyped_data(), right.size_bytes());
  return WithTypes(values, [&](auto given, auto) {
    using Given = decltype(given);
    for (int64_t member = 0; member < members; ++member) {
      const int32_t* at = positions.typed_data() + member * size;
      Eigen::Map<const Eigen::SparseMatrix<Given, Eigen::RowMajor>> triangle(
          size, size, at[size] - at[0], at, columns.typed_data(),
          static_cast<const Given*>(values.untyped_data()));
      auto x = Columns<Given>(*solution, member * count * size, size, count);
      if (is_lower) triangle.template triangularView<Eigen::UnitLower>().solveInPlace(x);
      else triangle.template triangularView<Eigen::UnitUpper>().solveInPlace(x);
    }
  });
}

}  // namespace

#define SPARSE_JIT_MATRIX Arg<In>().Arg<In>().Arg<Any>()
#define SPARSE_JIT_RESULT(flag) Ret<Any>().Attr<int64_t>("size").Attr<int64_t>(flag)
SPARSE_JIT_HANDLER(sparse_jit_solve, SolveCall,
                   SPARSE_JIT_MATRIX.Arg<Any>().SPARSE_JIT_RESULT("is_hermitian")
                       .Attr<int64_t>("is_transposed"));
SPARSE_JIT_HANDLER(sparse_jit_pivots, PivotsCall, SPARSE_JIT_MATRIX.SPARSE_JIT_RESULT("is_hermitian"));
SPARSE_JIT_HANDLER(sparse_jit_inverse_at, InverseCall,
                   SPARSE_JIT_MATRIX.Arg<In>().Arg<In>().SPARSE_JIT_RESULT("is_hermitian"));
SPARSE_JIT_HANDLER(sparse_jit_substitute, SubstituteCall,
                   SPARSE_JIT_MATRIX.Arg<Any>().SPARSE_JIT_RESULT("is_lower"));

SPARSE_JIT_EXPORT void sparse_jit_use_libraries(void* dissection, void** routines) {
  nested_dissection = reinterpret_cast<decltype(nested_dissection)>(dissection);
  std::copy_n(routines, std::size(blas_routines), blas_routines);
}

SPARSE_JIT_EXPORT void sparse_jit_release_factors(const void* owner) { cache.Release(owner); }

SPARSE_JIT_EXPORT void sparse_jit_count_factorizations(int64_t* counts) {
  counts[0] = analyses, counts[1] = factorizations;
}

}  // namespace sparse_jit
