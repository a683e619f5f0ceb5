// The custom calls for direct solves. `backend/solves.py` says what each is for.
#include <complex>
#include <cstdio>
#include <cstring>

#include "../exports.h"
#include "../tasks.h"
#include "blas.h"
#include "inverse.h"

namespace sparse_jit {
namespace {

using In = ffi::Buffer<ffi::S32>;
using Any = ffi::AnyBuffer;
using Out = ffi::Result<Any>;
using IntsOut = ffi::Result<In>;

// The cache is never destroyed, since XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

constexpr int64_t kColumnsAtOnce = 16;
constexpr const char* kIterate = "Solve by iteration, as in jax.scipy.sparse.linalg.gmres(lambda v: A @ v, b).";
constexpr const char* kReorder =
    "A Cholesky factor that is read keeps the order of the matrix. Reorder its rows and columns "
    "first, as by scipy.sparse.csgraph.reverse_cuthill_mckee.";

template <typename... Numbers>
ffi::Error Failure(ffi::ErrorCode code, const char* remedy, const char* cause, Numbers... numbers) {
  char text[256];
  std::snprintf(text, sizeof text, cause, numbers...);
  return {code, std::string("sparse_jit: ") + text + " " + remedy};
}

template <typename Body>
ffi::Error Reported(const char* remedy, Body body) {
  return Guarded([&] {
    try {
      body();
    } catch (TooMuchFill fill) {
      return Failure(ffi::ErrorCode::kResourceExhausted, remedy,
                     "this matrix's factors would take more than %.2f GB, and there is memory for "
                     "only %.2f GB of them.", fill.needed / 1e9, fill.allowed / 1e9);
    } catch (Unstable found) {
      return Failure(ffi::ErrorCode::kFailedPrecondition, remedy,
                     "this matrix has no stable factors in any order that was tried. The least "
                     "backward error was %.1e.", found.error);
    } catch (const std::runtime_error& error) {
      return ffi::Error(ffi::ErrorCode::kUnavailable, std::string("sparse_jit: ") + error.what());
    }
    return ffi::Error::Success();
  });
}

// Calls `body` with a number of the buffer's type, and one of the type that it is computed in.
template <typename Body>
ffi::Error WithTypes(const Any& values, const char* remedy, Body body) {
  return Reported(remedy, [&] {
    switch (values.element_type()) {
      case ffi::F32: body(float(), double()); break;
      case ffi::F64: body(double(), double()); break;
      case ffi::C64: body(std::complex<float>(), std::complex<double>()); break;
      default: body(std::complex<double>(), std::complex<double>());
    }
  });
}

template <typename Given>
auto Columns(const Any& buffer, int64_t first, int64_t rows, int64_t columns) {
  return Eigen::Map<Eigen::Matrix<Given, Eigen::Dynamic, Eigen::Dynamic>>(
      static_cast<Given*>(buffer.untyped_data()) + first, rows, columns);
}

// Square patterns in compressed rows, one below the other.
struct Stack {
  In positions, columns;
  int64_t size;

  int64_t Count() const { return (positions.element_count() - 1) / size; }

  Rows operator[](int64_t member) const {
    const int32_t* at = positions.typed_data() + member * size;
    return {at, columns.typed_data() + at[0], int32_t(size)};
  }
};

// Calls `body` with the number of each matrix, its solver, and a number of the caller's type.
// Small matrices, which the BLAS would not share among threads, are taken several at a time.
template <typename Body>
ffi::Error ForEachSolver(ffi::ThreadPool pool, Stack stack, Any values, Purpose purpose, bool is_hermitian, Body body) {
  // These bound the entries of all matrices together, and of each matrix.
  constexpr int64_t kLeastShared = 1 << 14, kMostSmall = 1 << 17;
  static const int64_t cores = UsableCores();
  int64_t members = stack.Count(), entries = stack.positions.typed_data()[members * stack.size];
  bool is_shared = entries >= kLeastShared && entries <= kMostSmall * members && purpose != Purpose::kSolvingByPardiso;
  int64_t workers = is_shared ? std::min(cores, pool.num_threads()) : 1;
  return WithTypes(values, purpose == Purpose::kReadingInGivenOrder ? kReorder : kIterate, [&](auto given, auto scalar) {
    using Given = decltype(given);
    using Scalar = decltype(scalar);
    Request request{purpose, is_hermitian, Eigen::NumTraits<Given>::epsilon(), stack.columns.typed_data(),
                    members <= Cache::kMostKept};
    std::exception_ptr failure;
    std::atomic<bool> has_failed{false};
    auto run = [&](int64_t member) {
      try {
        if (has_failed) return;
        Rows rows = stack[member];
        auto numbers = Eigen::Map<Eigen::Vector<Given, Eigen::Dynamic>>(
            static_cast<Given*>(values.untyped_data()) + rows.positions[0], rows.count());
        Solver<Scalar> solver(cache, rows, numbers.template cast<Scalar>(), request);
        body(member, solver, given);
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
    };
    RunTasks(pool, members, workers, [&] { return run; });
    if (failure) std::rethrow_exception(failure);
  });
}

ffi::Error SolveCall(ffi::ThreadPool pool, In positions, In columns, Any values, Any right, Out solution,
                     int64_t size, int64_t is_hermitian, int64_t is_transposed, int64_t by_pardiso) {
  Stack stack{positions, columns, size};
  int64_t count = right.element_count() / (stack.Count() * size);
  Purpose purpose = by_pardiso ? Purpose::kSolvingByPardiso : Purpose::kReading;
  return ForEachSolver(pool, stack, values, purpose, is_hermitian, [&](int64_t member, auto& solver, auto given) {
    using Given = decltype(given);
    using Scalar = typename std::decay_t<decltype(solver)>::Dense::Scalar;
    for (int64_t n = 0; n < count; n += kColumnsAtOnce) {
      int64_t first = (member * count + n) * size, width = std::min(kColumnsAtOnce, count - n);
      auto b = Columns<Given>(right, first, size, width).template cast<Scalar>();
      Columns<Given>(*solution, first, size, width) = solver.Solve(b, is_transposed).template cast<Given>();
    }
  });
}

ffi::Error DeterminantCall(ffi::ThreadPool pool, In positions, In columns, Any values, Out pairs, int64_t size,
                           int64_t is_hermitian) {
  auto body = [&](int64_t member, auto& solver, auto given) {
    using Given = decltype(given);
    auto [sign, logarithm] = solver.AccurateFactors().LogDeterminant();
    Columns<Given>(*pairs, 2 * member, 2, 1) << Given(sign), Given(logarithm);
  };
  return ForEachSolver(pool, {positions, columns, size}, values, Purpose::kReading, is_hermitian, body);
}

ffi::Error InverseCall(ffi::ThreadPool pool, In positions, In columns, Any values, In starts, In wanted,
                       Out elements, int64_t size, int64_t is_hermitian) {
  std::memset(elements->untyped_data(), 0, elements->size_bytes());
  auto body = [&](int64_t member, auto& solver, auto given) {
    using Given = decltype(given);
    Inverse inverse(solver);
    Rows rows = Stack{starts, wanted, size}[member];
    Given* found = static_cast<Given*>(elements->untyped_data()) + rows.positions[0];
    rows.ForEach([&](int32_t row, int32_t column, int32_t e) { found[e] = Given(inverse.At(row, column)); });
  };
  return ForEachSolver(pool, {positions, columns, size}, values, Purpose::kReading, is_hermitian, body);
}

ffi::Error WidestLevelCall(In positions, In columns, IntsOut widths, int64_t size) {
  Stack stack{positions, columns, size};
  return Reported(kIterate, [&] {
    for (int64_t member = 0; member < stack.Count(); ++member) widths->typed_data()[member] = WidestLevel(stack[member]);
  });
}

ffi::Error CountFactorCall(In positions, In columns, IntsOut lengths, int64_t size) {
  // An entry takes this many bytes in the library's factors, the result and its layouts together.
  constexpr double kBytes = 48;
  Stack stack{positions, columns, size};
  std::memset(lengths->typed_data(), 0, lengths->size_bytes());
  return Reported(kReorder, [&] {
    Budget budget;
    double entries = 0;
    for (int64_t member = 0; member < stack.Count(); ++member)
      ForEachInFactor(stack[member], [&, counts = lengths->typed_data() + member * size](
                                         int32_t row, int32_t column) {
        ++counts[column], ++entries;
        if (row == column) budget.Require(kBytes * entries);
      });
  });
}

ffi::Error ListFactorCall(In positions, In columns, In starts, IntsOut rows, int64_t size) {
  Stack stack{positions, columns, size};
  std::memset(rows->typed_data(), 0, rows->size_bytes());
  return Reported(kReorder, [&] {
    for (int64_t member = 0; member < stack.Count(); ++member) {
      const int32_t* bounds = starts.typed_data() + member * size;
      Ints next(bounds, bounds + size);
      ForEachInFactor(stack[member], [&](int32_t row, int32_t column) {
        if (next[column] < bounds[column + 1]) rows->typed_data()[next[column]++] = row;
      });
    }
  });
}

ffi::Error FactorCall(ffi::ThreadPool pool, In positions, In columns, Any values, In starts, In wanted,
                      Out elements, int64_t size) {
  std::memset(elements->untyped_data(), 0, elements->size_bytes());
  auto body = [&](int64_t member, auto& solver, auto given) {
    using Given = decltype(given);
    using Scalar = typename std::decay_t<decltype(solver)>::Dense::Scalar;
    const Factors<Scalar>& factors = solver.AccurateFactors();
    Rows lines = Stack{starts, wanted, size}[member];
    Given* found = static_cast<Given*>(elements->untyped_data()) + lines.positions[0];
    if (factors.HasFailed()) return void(std::fill_n(found, lines.count(), Given(NAN)));
    // Eigen's LU may have moved whole subtrees, which changes no number.
    std::vector<Scalar> line(size);
    typename Triangles<Scalar>::Entries entries;
    for (int32_t column = 0; column < size; ++column) {
      int32_t place = factors.Column(column);
      factors.triangles().ReadColumn(place, entries);
      for (const auto& [row, value] : entries) line[row] = value;
      double root = std::sqrt(Eigen::numext::real(std::exchange(line[place], 1)));
      for (int32_t e = lines.Start(column); e < lines.Start(column + 1); ++e)
        found[e] = Given(root * line[factors.Row(lines.columns[e])]);
    }
  };
  return ForEachSolver(pool, {positions, columns, size}, values, Purpose::kReadingInGivenOrder, true, body);
}

ffi::Error SubstituteCall(In positions, In columns, Any values, Any right, Out solution,
                          int64_t size, int64_t is_lower) {
  int64_t members = (positions.element_count() - 1) / size;
  int64_t count = right.element_count() / (members * size);
  return WithTypes(values, kIterate, [&](auto given, auto scalar) {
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

#define SPARSE_JIT_MATRIX Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Arg<Any>()
#define SPARSE_JIT_RESULT(flag) Ret<Any>().Attr<int64_t>("size").Attr<int64_t>(flag)
#define SPARSE_JIT_INTEGERS Ret<In>().Attr<int64_t>("size")
SPARSE_JIT_HANDLER(sparse_jit_solve, SolveCall,
                   SPARSE_JIT_MATRIX.Arg<Any>().SPARSE_JIT_RESULT("is_hermitian")
                       .Attr<int64_t>("is_transposed").Attr<int64_t>("by_pardiso"));
SPARSE_JIT_HANDLER(sparse_jit_determinant, DeterminantCall,
                   SPARSE_JIT_MATRIX.SPARSE_JIT_RESULT("is_hermitian"));
SPARSE_JIT_HANDLER(sparse_jit_inverse_at, InverseCall,
                   SPARSE_JIT_MATRIX.Arg<In>().Arg<In>().SPARSE_JIT_RESULT("is_hermitian"));
SPARSE_JIT_HANDLER(sparse_jit_substitute, SubstituteCall,
                   Arg<In>().Arg<In>().Arg<Any>().Arg<Any>().SPARSE_JIT_RESULT("is_lower"));
SPARSE_JIT_HANDLER(sparse_jit_widest_level, WidestLevelCall, Arg<In>().Arg<In>().SPARSE_JIT_INTEGERS);
SPARSE_JIT_HANDLER(sparse_jit_count_factor, CountFactorCall, Arg<In>().Arg<In>().SPARSE_JIT_INTEGERS);
SPARSE_JIT_HANDLER(sparse_jit_list_factor, ListFactorCall, Arg<In>().Arg<In>().Arg<In>().SPARSE_JIT_INTEGERS);
SPARSE_JIT_HANDLER(sparse_jit_factor_at, FactorCall,
                   SPARSE_JIT_MATRIX.Arg<In>().Arg<In>().Ret<Any>().Attr<int64_t>("size"));

SPARSE_JIT_EXPORT void sparse_jit_use_pardiso(const PardisoRoutines* routines) { pardiso_routines = *routines; }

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
