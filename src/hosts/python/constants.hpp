// Compares the values that a guard expects with those that it finds.
#pragma once

#include "hosts/python/bindings.hpp"

namespace kernship::core {

// Stands for an object among a guard's constants without keeping it alive. It may be a tuple's
// item. A plain weak reference would not do, since one of those can be a dict's key itself.
struct WeakConstant {
  nb::weakref reference;
};

// Null once the object has gone.
PyObject* referent(nb::handle reference);

// The weak reference of a `WeakConstant`, and null for any other value.
PyObject* reference_in(PyObject* value);

// Whether two values are the same constant, which 1 and 1.0 are not, nor the two zeros. Unless
// `trusted`, == is used only on Python's own types, so other objects have to be identical.
bool same_value(PyObject* ours, PyObject* theirs, bool trusted);

// `value` with its object in the place of each `WeakConstant`. Null if one of them has gone.
nb::object with_objects(nb::handle value);

}  // namespace kernship::core
