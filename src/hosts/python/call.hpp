// The tensors and numbers of one call from Python, read without running any Python code.
#pragma once

#include <array>
#include <vector>

#include "hosts/python/bindings.hpp"
#include "op/binding.hpp"

namespace kernship::core {

// On the stack where it fits. Nothing per thread would do, since allocating a tensor can run a
// finaliser that makes another call.
template <typename T, size_t Near = 24>
class Scratch {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): items are written before they are read.
  explicit Scratch(size_t count) : heap_(count > Near ? count : 0) {
    items_ = {heap_.empty() ? near_.data() : heap_.data(), count};
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T& operator[](size_t index) const { return items_[index]; }
  [[nodiscard]] std::span<T> all() const { return items_; }

 private:
  std::array<T, Near> near_;
  std::vector<T> heap_;
  std::span<T> items_;
};

// Everything in it is borrowed from the caller's arguments.
struct Call {
  Call(size_t num_tensors, size_t num_scalars)
      : objects(num_tensors), tensors(num_tensors), scalars(num_scalars) {}
  [[nodiscard]] Arguments arguments() const { return {tensors.all(), scalars.all()}; }

  Scratch<PyObject*> objects;
  Scratch<DLTensor> tensors;
  Scratch<ks_scalar> scalars;
  // The op's weights and state, and then any objects that its result returns as they are. The
  // caller keeps them alive.
  std::span<PyObject* const> held;
};

// False for anything but a float or an int of 64 bits.
inline bool read_number(PyObject* value, ks_scalar& scalar) {
  if (Py_TYPE(value) == &PyFloat_Type) {
    scalar = {1, 0, PyFloat_AsDouble(value)};
    return true;
  }
  if (Py_TYPE(value) != &PyLong_Type) return false;
  int overflow = 0;
  scalar = {0, PyLong_AsLongLongAndOverflow(value, &overflow), 0};
  return overflow == 0;
}

inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace kernship::core
