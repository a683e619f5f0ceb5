// Repeating a direct call. `shortcut.py` says what to check and what to run, in plain tuples, so
// that Python's collector sees every reference.
#include "python.h"  // first, as Python asks

#include <array>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "exports.h"
#include "launch.h"

namespace sparse_jit {
namespace {

using namespace python;

// The fields of the named tuples in `shortcut.py` and `execution/launch.py`.
enum RouteField { kSettings, kArgumentCount, kTakesKeywords, kReads, kFacts, kWatched, kTable };
enum RecordingField { kSignature, kKept, kInputs, kByXla, kFinish, kShared, kIsLone, kBare, kUses };
enum BareField { kLaunch, kAddresses, kGiven, kBlanks, kRestock };

constexpr size_t kMostAddresses = 32, kUsualPool = 48;

struct ArrayMethods {
  Method is_deleted{"is_deleted"}, is_ready{"is_ready"}, address{"unsafe_buffer_pointer"};
};
const ArrayMethods* array;
int64_t bare_launches = 0;

// The arguments of a call, and all that has been read from them.
class Pool {
 public:
  Pool() { objects_.reserve(kUsualPool); }

  PyObject* operator[](size_t place) const { return objects_.at(place).get(); }
  size_t size() const { return objects_.size(); }

  void Add(Owned object) { objects_.push_back(std::move(object)); }

  void AddAll(Tuple items) {
    for (Py_ssize_t n = 0; n < items.size(); ++n) Add(Share(items[n]));
  }

  void Read(Tuple reads) {
    for (Py_ssize_t n = 0; n < reads.size(); n += 2) {
      PyObject *source = (*this)[reads.Number(n)], *how = reads[n + 1];
      if (PyUnicode_CheckExact(how)) Add(Own(PyObject_GetAttr(source, how)));
      else AddAll({Call(how, source).get()});
    }
  }

  Owned Identities(Tuple places) const {
    Owned ids = Own(PyTuple_New(places.size()));
    for (Py_ssize_t n = 0; n < places.size(); ++n)
      PyTuple_SetItem(ids.get(), n, Checked(PyLong_FromVoidPtr((*this)[places.Number(n)])));
    return ids;
  }

  bool Has(Tuple places, Tuple expected) const {
    for (Py_ssize_t n = 0; n < places.size(); ++n)
      if (!Equal((*this)[places.Number(n)], expected[n])) return false;
    return true;
  }

 private:
  std::vector<Owned> objects_;
};

// What is unusual about a call is for the long way to deal with, and to report.
template <typename Attempt>
Owned NullUnlessUsual(Attempt attempt) {
  try {
    return attempt();
  } catch (const Raised&) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
    PyErr_Clear();
  } catch (const std::out_of_range&) {  // a pytree with fewer leaves, or very many buffers
  }
  return nullptr;
}

Owned FindRecording(Tuple route, Tuple args, PyObject* kwargs, Pool& pool) {
  bool has_keywords = PyDict_Size(kwargs) > 0;
  if (size_t(args.size()) != route.Number(kArgumentCount)) return nullptr;
  if (has_keywords != (route[kTakesKeywords] == Py_True)) return nullptr;
  pool.AddAll(args);
  pool.Add(Share(kwargs));
  Tuple settings{route[kSettings]}, watched{route[kWatched]};
  for (Py_ssize_t n = 0; n < settings.size(); ++n) pool.Add(Call(settings[n]));
  pool.Read({route[kReads]});
  PyObject* found = PyDict_GetItem(route[kTable], pool.Identities(watched).get());
  if (!found) return nullptr;
  Owned entry = Share(found);
  for (Py_ssize_t n = 0; n < watched.size(); ++n)
    if (array->is_deleted.Holds(pool[watched.Number(n)])) return nullptr;
  Tuple recordings{Tuple{found}[0]};
  for (Py_ssize_t n = 0; n < recordings.size(); ++n) {
    Tuple recording{recordings[n]};
    if (pool.Has({route[kFacts]}, {recording[kSignature]}) && Owned(PyIter_Next(recording[kUses])))
      return Share(recording.object);
  }
  return nullptr;
}

// Raises if it is empty, as when other threads have used a new stock up.
Owned Pop(PyObject* list) {
  Py_ssize_t size = PyList_Size(list);
  Owned last = Share(PyList_GetItem(list, size - 1));
  CheckedTruth(PyList_SetSlice(list, size - 1, size, nullptr));
  return last;
}

// Of a bare launch, in the order of its `Launch`.
class Addresses {
 public:
  explicit Addresses(PyObject* fixed) : count_(PyBytes_Size(fixed) / sizeof(char*)) {
    if (count_ > kMostAddresses) throw std::out_of_range("addresses");
    std::memcpy(addresses_.data(), PyBytes_AsString(fixed), count_ * sizeof(char*));
  }

  void Add(char* address) { addresses_.at(count_++) = address; }

  char* const* data() const { return addresses_.data(); }

 private:
  size_t count_;
  std::array<char*, kMostAddresses> addresses_;
};

// Opening one keeps an array's memory, whoever deletes it. It refuses one that has failed.
using Pins = Views<kMostAddresses>;

// The last arrays that were found ready, sound and laid out row by row, which they stay until they
// are deleted. Asking again would take a tenth of a small product.
class Vetted {
 public:
  // Null if it is not ready. One that is new here gets pinned.
  char* AddressOf(PyObject* each, Pins& pins) {
    Owned reference = Own(PyWeakref_NewRef(each, nullptr));  // the same one, while that is held
    for (const Known& known : known_)
      if (known.reference == reference.get()) return known.address;
    if (array->is_deleted.Holds(each) || !array->is_ready.Holds(each)) return nullptr;
    char* address = pins.Open(each);
    Known& oldest = known_[added_++ % known_.size()];
    Py_XDECREF(std::exchange(oldest, {reference.release(), address}).reference);
    return address;
  }

 private:
  struct Known {
    PyObject* reference;  // weak. The last ones are never released, as Python may be gone by then
    char* address;
  };
  std::array<Known, 32> known_{};
  size_t added_ = 0;
} vetted;

// The stock is refilled while the other threads start on the kernel. That lets go of the GIL, so
// all buffers are pinned for it. Otherwise the GIL stays held from the last look at them, and none
// can be freed.
Owned RunBare(Tuple bare, Tuple inputs, const Pool& pool) {
  Tuple given{bare[kGiven]};
  auto operand = [&](Py_ssize_t n) { return pool[inputs.Number(given.Number(n))]; };
  Pins pins;
  Addresses addresses(bare[kAddresses]);
  for (Py_ssize_t n = 0; n < given.size(); ++n) {
    char* address = vetted.AddressOf(operand(n), pins);
    if (!address) return nullptr;
    addresses.Add(address);
  }
  if (PyList_Size(bare[kBlanks]) == 0) Call(bare[kRestock]);
  Owned results = Pop(bare[kBlanks]);
  bool restocks = PyList_Size(bare[kBlanks]) == 0;
  for (Py_ssize_t n = 0; n < given.size(); ++n) {
    if (array->is_deleted.Holds(operand(n))) return nullptr;
    if (restocks && !pins.Holds(operand(n))) pins.Open(operand(n));
  }
  Tuple blanks{results.get()};
  for (Py_ssize_t n = 0; n < blanks.size(); ++n) {
    if (array->is_deleted.Holds(blanks[n])) return nullptr;  // by way of `jax.live_arrays()`
    if (restocks) addresses.Add(pins.Open(blanks[n]));
    else addresses.Add(static_cast<char*>(PyLong_AsVoidPtr(array->address(blanks[n]).get())));
  }
  std::function<void()> errand;
  if (restocks) errand = [restock = bare[kRestock]] { Py_XDECREF(PyObject_CallNoArgs(restock)); };
  auto* launch = reinterpret_cast<const Launch*>(PyBytes_AsString(bare[kLaunch]));
  bool succeeded = launch->Run(addresses.data(), errand);
  if (PyErr_Occurred()) throw Raised{};
  bare_launches += succeeded;
  if (succeeded) return results;
  // Or the next call would restock for longer than the helpers wait, and be declined in its turn.
  CheckedTruth(PyList_Append(bare[kBlanks], results.get()));
  return nullptr;
}

Owned RunByXla(Tuple recording, const Pool& pool) {
  Tuple inputs{recording[kInputs]}, kept{recording[kKept]};
  Owned operands = Own(PyTuple_New(inputs.size()));
  for (Py_ssize_t n = 0; n < inputs.size(); ++n) {
    size_t place = inputs.Number(n);
    PyObject* operand = place < pool.size() ? pool[place] : kept[place - pool.size()];
    PyTuple_SetItem(operands.get(), n, Py_NewRef(operand));
  }
  std::optional<LoneDispatch> dispatch;
  if (recording[kIsLone] == Py_True) dispatch.emplace();
  return Own(PyObject_CallObject(recording[kByXla], operands.get()));
}

Owned Repeat(Tuple recording, const Pool& pool) {
  Owned results;
  if (PyObject* bare = recording[kBare]; bare != Py_None)
    results = NullUnlessUsual([&] { return RunBare({bare}, {recording[kInputs]}, pool); });
  if (!results) results = RunByXla(recording, pool);
  Tuple shared{recording[kShared]};
  Owned pieces = Own(PyTuple_New(1 + shared.size()));
  PyTuple_SetItem(pieces.get(), 0, results.release());
  for (Py_ssize_t n = 0; n < shared.size(); ++n)
    PyTuple_SetItem(pieces.get(), 1 + n, Py_NewRef(pool[shared.Number(n)]));
  return Own(PyObject_CallObject(recording[kFinish], pieces.get()));
}

// `bound` has a function that gives the current trace, the trace that it must be, and the routes.
PyObject* Take(PyObject* bound, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 2 || !PyTuple_Check(arguments[0]) || !PyDict_Check(arguments[1]))
    return PyErr_Format(PyExc_TypeError, "a shortcut takes a tuple and a dict");
  Tuple own{bound}, routes{own[2]};
  if (Call(own[0]).get() != own[1]) Py_RETURN_NOTIMPLEMENTED;
  for (Py_ssize_t n = 0; n < routes.size(); ++n) {
    Pool pool;
    auto find = [&] { return FindRecording({routes[n]}, {arguments[0]}, arguments[1], pool); };
    if (Owned recording = NullUnlessUsual(find)) return Repeat({recording.get()}, pool).release();
  }
  Py_RETURN_NOTIMPLEMENTED;
} catch (const Raised&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

}  // namespace

SPARSE_JIT_EXPORT PyObject* sparse_jit_shortcut(PyObject* bound) try {
  static PyMethodDef take{"take", PyCFunction(reinterpret_cast<void (*)()>(Take)), METH_FASTCALL};
  if (!array) array = new ArrayMethods;
  return PyCFunction_NewEx(&take, bound, nullptr);
} catch (...) {
  return PyErr_NoMemory();
}

SPARSE_JIT_EXPORT int64_t sparse_jit_bare_launches() { return bare_launches; }

}  // namespace sparse_jit
