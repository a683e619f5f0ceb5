// Repeating a direct call. `frontend/shortcut.py` says what to check and what to run, in plain
// tuples, so that Python's collector sees every reference.
#include "python.h"  // first, as Python asks

#include <stdexcept>
#include <utility>
#include <vector>

#include "exports.h"

namespace sparse_jit {
namespace {

using namespace python;

// The fields of the named tuples in `frontend/shortcut.py`.
enum RouteField { kArgumentCount, kTakesKeywords, kReads, kFacts, kWatched, kTable };
enum RecordingField { kSignature, kKept, kInputs, kRun, kFinish, kShared, kUses };

constexpr size_t kUsualPool = 48;

const Method* is_deleted;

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

// Runs `attempt`, and returns null if it raises. The full Python path then deals with the unusual
// call, and reports any error.
template <typename Attempt>
Owned NullUnlessUsual(Attempt attempt) {
  try {
    return attempt();
  } catch (const Raised&) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
    PyErr_Clear();
  } catch (const std::out_of_range&) {  // A pytree had fewer leaves than the recorded one.
  }
  return nullptr;
}

Owned FindRecording(Tuple route, Tuple args, PyObject* kwargs, Pool& pool) {
  bool has_keywords = PyDict_Size(kwargs) > 0;
  if (size_t(args.size()) != route.Number(kArgumentCount)) return nullptr;
  if (has_keywords != (route[kTakesKeywords] == Py_True)) return nullptr;
  pool.AddAll(args);
  pool.Add(Share(kwargs));
  Tuple watched{route[kWatched]};
  pool.Read({route[kReads]});
  PyObject* found = PyDict_GetItem(route[kTable], pool.Identities(watched).get());
  if (!found) return nullptr;
  Owned entry = Share(found);
  for (Py_ssize_t n = 0; n < watched.size(); ++n)
    if (is_deleted->Holds(pool[watched.Number(n)])) return nullptr;
  Tuple recordings{Tuple{found}[0]};
  for (Py_ssize_t n = 0; n < recordings.size(); ++n) {
    Tuple recording{recordings[n]};
    if (pool.Has({route[kFacts]}, {recording[kSignature]}) && Owned(PyIter_Next(recording[kUses])))
      return Share(recording.object);
  }
  return nullptr;
}

Owned Run(Tuple recording, const Pool& pool) {
  Tuple inputs{recording[kInputs]}, kept{recording[kKept]};
  Owned operands = Own(PyTuple_New(inputs.size()));
  for (Py_ssize_t n = 0; n < inputs.size(); ++n) {
    size_t place = inputs.Number(n);
    PyObject* operand = place < pool.size() ? pool[place] : kept[place - pool.size()];
    PyTuple_SetItem(operands.get(), n, Py_NewRef(operand));
  }
  return Own(PyObject_CallObject(recording[kRun], operands.get()));
}

Owned Repeat(Tuple recording, const Pool& pool) {
  Owned results = Run(recording, pool);
  Tuple shared{recording[kShared]};
  Owned pieces = Own(PyTuple_New(1 + shared.size()));
  PyTuple_SetItem(pieces.get(), 0, results.release());
  for (Py_ssize_t n = 0; n < shared.size(); ++n)
    PyTuple_SetItem(pieces.get(), 1 + n, Py_NewRef(pool[shared.Number(n)]));
  return Own(PyObject_CallObject(recording[kFinish], pieces.get()));
}

// `bound` holds a function that gives the current trace, the required trace, and the routes.
PyObject* Take(PyObject* bound, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 2 || !PyTuple_Check(arguments[0]) || !PyDict_Check(arguments[1]))
    return PyErr_Format(PyExc_TypeError, "a shortcut takes a tuple and a dict");
  Tuple fields{bound}, routes{fields[2]};
  if (Call(fields[0]).get() != fields[1]) Py_RETURN_NOTIMPLEMENTED;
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
  if (!is_deleted) is_deleted = new Method("is_deleted");
  return PyCFunction_NewEx(&take, bound, nullptr);
} catch (...) {
  return PyErr_NoMemory();
}

}  // namespace sparse_jit
