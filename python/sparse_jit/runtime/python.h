// The little that the runtime needs of Python's stable ABI. Whoever uses it holds the GIL.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <memory>

namespace sparse_jit::python {

inline bool KnowsThisThread() { return PyGILState_GetThisThreadState(); }  // this needs no GIL

struct Raised {};  // Python has the exception

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline PyObject* Checked(PyObject* object) { return object ? object : throw Raised{}; }
inline bool CheckedTruth(int truth) { return truth >= 0 ? truth : throw Raised{}; }

inline Owned Own(PyObject* fresh) { return Owned(Checked(fresh)); }
inline Owned Share(PyObject* borrowed) { return Owned(Py_NewRef(Checked(borrowed))); }

inline Owned Call(PyObject* function) { return Own(PyObject_CallNoArgs(function)); }

inline Owned Call(PyObject* function, PyObject* argument) {
  return Own(PyObject_CallFunctionObjArgs(function, argument, nullptr));
}

inline bool Equal(PyObject* a, PyObject* b) {
  return a == b || CheckedTruth(PyObject_RichCompareBool(a, b, Py_EQ));
}

// Borrowed, as its items are.
struct Tuple {
  PyObject* object;

  Py_ssize_t size() const { return Py_SIZE(object); }
  PyObject* operator[](Py_ssize_t n) const { return Checked(PyTuple_GetItem(object, n)); }
  size_t Number(Py_ssize_t n) const { return PyLong_AsSize_t((*this)[n]); }
};

// One that takes no arguments.
class Method {
 public:
  explicit Method(const char* name) : name_(Checked(PyUnicode_InternFromString(name))) {}

  Owned operator()(PyObject* self) const {
    return Own(PyObject_CallMethodObjArgs(self, name_, nullptr));
  }

  bool Holds(PyObject* self) const { return (*this)(self).get() == Py_True; }

 private:
  PyObject* name_;  // never released, since the interpreter may be gone by then
};

}  // namespace sparse_jit::python
