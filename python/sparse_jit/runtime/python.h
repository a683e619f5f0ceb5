// The few parts of Python's stable ABI that the runtime needs. Callers must hold the GIL.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <memory>

namespace sparse_jit::python {

// This function alone needs no GIL.
inline bool KnowsThisThread() { return PyGILState_GetThisThreadState(); }

struct Raised {};  // Thrown when a Python exception has been set.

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

// A borrowed reference to a tuple. Its items are borrowed too.
struct Tuple {
  PyObject* object;

  Py_ssize_t size() const { return Py_SIZE(object); }
  PyObject* operator[](Py_ssize_t n) const { return Checked(PyTuple_GetItem(object, n)); }
  size_t Number(Py_ssize_t n) const { return PyLong_AsSize_t((*this)[n]); }
};

// A Python method that takes no arguments.
class Method {
 public:
  explicit Method(const char* name) : name_(Checked(PyUnicode_InternFromString(name))) {}

  Owned operator()(PyObject* self) const {
    return Own(PyObject_CallMethodObjArgs(self, name_, nullptr));
  }

  bool Holds(PyObject* self) const { return (*this)(self).get() == Py_True; }

 private:
  PyObject* name_;  // This is never released, since the interpreter may be gone by then.
};

}  // namespace sparse_jit::python
