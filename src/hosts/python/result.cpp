#include "hosts/python/result.hpp"

#include <algorithm>

namespace kernship::core {
namespace {

bool is(nb::handle maker, PyTypeObject& type) {
  return maker.ptr() == reinterpret_cast<PyObject*>(&type);
}

nb::object make(nb::handle maker, std::span<PyObject* const> items) {
  if (is(maker, PyDict_Type)) {
    nb::dict made;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      made[nb::handle(items[i])] = nb::handle(items[i + 1]);
    }
    return made;
  }
  const bool list = is(maker, PyList_Type);
  if (!list && !is(maker, PyTuple_Type)) {
    return checked(PyObject_Vectorcall(maker.ptr(), items.data(), items.size(), nullptr));
  }
  const auto length = static_cast<Py_ssize_t>(items.size());
  nb::object made = checked(list ? PyList_New(length) : PyTuple_New(length));
  for (Py_ssize_t i = 0; i < length; ++i) {
    (list ? PyList_SetItem : PyTuple_SetItem)(made.ptr(), i, Py_NewRef(items[i]));
  }
  return made;
}

}  // namespace

Result::Result(size_t num_tensors, std::vector<Step> steps, size_t root)
    : num_tensors_(num_tensors), steps_(std::move(steps)), root_(root) {
  size_t made = num_tensors_;
  const auto is_missing = [&](size_t value) { return value >= made; };
  for (const auto& [maker, operands] : steps_) {
    if (operands && std::ranges::any_of(*operands, is_missing)) {
      throw nb::value_error("a step uses a value that comes after it");
    }
    ++made;
  }
  if (is_missing(root_)) throw nb::value_error("no step makes the result");
}

nb::object Result::run_steps(std::span<const nb::object> tensors,
                             std::span<PyObject* const> objects) const {
  const Scratch<nb::object, 4> made(steps_.size());
  for (size_t i = 0; i < steps_.size(); ++i) {
    const auto& [maker, operands] = steps_[i];
    if (!operands) {
      made[i] = maker;
      continue;
    }
    if (PyLong_CheckExact(maker.ptr())) {
      const auto position = nb::cast<size_t>(maker);
      if (position >= objects.size()) {
        fail(KS_BAD_ARGUMENT, "the result holds an object that only the jitted function can find");
      }
      made[i] = nb::borrow(objects[position]);
      continue;
    }
    const Scratch<PyObject*> items(operands->size());
    std::ranges::transform(*operands, items.all().begin(), [&](size_t value) {
      return (value < num_tensors_ ? tensors[value] : made[value - num_tensors_]).ptr();
    });
    made[i] = make(maker, items.all());
  }
  return std::move(made[root_ - num_tensors_]);
}

void bind_result(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Result>(module, "Result")
      .def(nb::init<size_t, std::vector<Result::Step>, size_t>(), "num_tensors"_a, "steps"_a,
           "root"_a)
      .def("build", [](const Result& result, const std::vector<nb::object>& tensors) {
        if (tensors.size() != result.num_tensors()) throw nb::value_error("wrong tensor count");
        return result.build(tensors);
      });
}

}  // namespace kernship::core
