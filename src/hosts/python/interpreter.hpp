// Functions that every CPython since 3.12 exports, but that the stable ABI's headers leave out.
#pragma once

#include "hosts/python/bindings.hpp"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier)
extern "C" {
int PyDict_AddWatcher(int (*callback)(int event, PyObject* dict, PyObject* key, PyObject* value));
int PyDict_Watch(int watcher, PyObject* dict);
int PyFunction_AddWatcher(int (*callback)(int event, PyObject* function, PyObject* value));
PyObject* PyFunction_GetCode(PyObject* function);
PyObject* PyFunction_GetDefaults(PyObject* function);
PyObject* PyFunction_GetKwDefaults(PyObject* function);
PyObject* PyFunction_GetGlobals(PyObject* function);
PyObject* PyFunction_GetClosure(PyObject* function);
PyFrameObject* PyFrame_GetBack(PyFrameObject* frame);
PyObject* PyCell_Get(PyObject* cell);
PyObject* PyType_GetDict(PyTypeObject* type);
PyObject** _PyObject_GetDictPtr(PyObject* object);
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

namespace kernship::core {

// From the enums PyDict_WatchEvent and PyFunction_WatchEvent.
inline constexpr int kDictDeallocated = 5;
inline constexpr int kFunctionDestroyed = 1;  // the events after this one are modifications

// The start of a list object.
struct ListLayout {
  PyVarObject head;
  PyObject** items;
};

// The start of a set object.
struct SetLayout {
  PyObject head;
  Py_ssize_t fill;
  Py_ssize_t used;
  Py_ssize_t mask;  // one less than the number of entries
  struct Entry {
    PyObject* member;
    Py_hash_t hash;
  }* entries;
};

// The start of a class object.
struct TypeLayout {
  PyVarObject head;
  const char* name;
  Py_ssize_t basic_size;  // of its instances
};

}  // namespace kernship::core
