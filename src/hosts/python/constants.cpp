#include "hosts/python/constants.hpp"

#include <bit>

namespace kernship::core {

PyObject* referent(nb::handle reference) {
  PyObject* object = PyWeakref_GetObject(reference.ptr());
  return object == Py_None ? nullptr : object;
}

PyObject* reference_in(PyObject* value) {
  static const nb::handle weak_class = nb::type<WeakConstant>();
  return nb::handle(value).type().is(weak_class)
             ? nb::inst_ptr<WeakConstant>(value)->reference.ptr()
             : nullptr;
}

bool same_value(PyObject* ours, PyObject* theirs, bool trusted) {
  if (ours == theirs) return true;
  if (Py_TYPE(ours) != Py_TYPE(theirs)) {
    PyObject* reference = reference_in(ours);
    return reference != nullptr && referent(reference) == theirs;
  }
  if (PyFloat_Check(ours)) {
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(ours)) ==
           std::bit_cast<uint64_t>(PyFloat_AsDouble(theirs));
  }
  if (PyTuple_Check(ours)) {
    const Py_ssize_t size = PyTuple_Size(ours);
    if (size != PyTuple_Size(theirs)) return false;
    for (Py_ssize_t i = 0; i < size; ++i) {
      if (!same_value(PyTuple_GetItem(ours, i), PyTuple_GetItem(theirs, i), trusted)) return false;
    }
    return true;
  }
  const bool plain =
      PyLong_CheckExact(ours) || PyUnicode_CheckExact(ours) || PyBytes_CheckExact(ours);
  return (trusted || plain) && nb::handle(ours).equal(nb::handle(theirs));
}

nb::object with_objects(nb::handle value) {
  if (PyObject* reference = reference_in(value.ptr())) return nb::borrow(referent(reference));
  if (!PyTuple_Check(value.ptr())) return nb::borrow(value);
  nb::list items;
  bool differs = false;
  for (const nb::handle item : nb::borrow<nb::tuple>(value)) {
    const nb::object object = with_objects(item);
    if (!object.is_valid()) return {};
    differs |= !object.is(item);
    items.append(object);
  }
  const nb::handle tuple_class(reinterpret_cast<PyObject*>(&PyTuple_Type));
  return differs ? tuple_class.attr("__new__")(value.type(), items) : nb::borrow(value);
}

}  // namespace kernship::core
