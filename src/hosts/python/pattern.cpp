#include "hosts/python/pattern.hpp"

#include <bit>

namespace kernship::core {
namespace {

// Stricter than ==, to which 1, 1.0 and True are alike, as are the two zeros, and NaN is unlike
// itself.
bool same_constant(PyObject* ours, PyObject* theirs) {
  if (ours == theirs) return true;
  if (Py_TYPE(ours) != Py_TYPE(theirs)) return false;
  if (PyFloat_Check(ours)) {
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(ours)) ==
           std::bit_cast<uint64_t>(PyFloat_AsDouble(theirs));
  }
  if (PyTuple_Check(ours) || PyFrozenSet_Check(ours)) {  // as a dict's key may be
    const nb::tuple left{nb::handle(ours)};
    const nb::tuple right{nb::handle(theirs)};
    if (left.size() != right.size()) return false;
    for (size_t i = 0; i < left.size(); ++i) {
      if (!same_constant(left[i].ptr(), right[i].ptr())) return false;
    }
    return true;
  }
  return nb::handle(ours).equal(nb::handle(theirs));
}

}  // namespace

void Pattern::add(nb::handle model) {
  const nb::object type = nb::borrow(model.type());
  if (nb::isinstance(model, nb::type<Leaf>())) {
    const auto leaf = nb::cast<Leaf>(model);
    const Kind number = leaf == Leaf::Int ? Kind::Int : Kind::Float;
    nodes_.push_back(leaf == Leaf::Tensor ? Node{Kind::Tensor, num_tensors_++, {}}
                                          : Node{number, num_scalars_++, {}});
  } else if (PyDict_Check(model.ptr())) {
    nodes_.push_back({Kind::Dict, nb::len(model), type});
    for (const auto [key, item] : nb::borrow<nb::dict>(model)) {
      nodes_.push_back({Kind::Constant, 0, nb::borrow(key)});
      add(item);
    }
  } else if (const bool list = PyList_Check(model.ptr()); list || PyTuple_Check(model.ptr())) {
    nodes_.push_back({list ? Kind::List : Kind::Tuple, nb::len(model), type});
    for (const nb::handle item : model) add(item);
  } else {
    const bool open = model.ptr() == Py_Ellipsis;
    nodes_.push_back({open ? Kind::Object : Kind::Constant, 0, nb::borrow(model)});
  }
}

bool Pattern::match(std::span<PyObject* const> items, const Framework& framework,
                    Call& call) const {
  Cursor at = nodes_.data();
  if (at++->number != items.size()) return false;
  return std::ranges::all_of(items, [&](PyObject* x) { return match(at, x, framework, call); });
}

bool Pattern::match(Cursor& at, PyObject* value, const Framework& framework, Call& call) {
  const Node& node = *at++;
  switch (node.kind) {
    case Kind::Tensor:
      call.objects[node.number] = value;
      return framework.read(value, call.tensors[node.number]);
    case Kind::Int:
    case Kind::Float:
      return read_number(value, call.scalars[node.number]) &&
             (call.scalars[node.number].is_float != 0) == (node.kind == Kind::Float);
    case Kind::Constant: return same_constant(node.value.ptr(), value);
    case Kind::Object: return true;
    default: break;
  }
  if (!nb::handle(value).type().is(node.value) || nb::len(value) != node.number) return false;
  Py_ssize_t position = 0;
  for (Py_ssize_t i = 0; std::cmp_less(i, node.number); ++i) {
    PyObject* item = nullptr;
    if (node.kind == Kind::Dict) {
      PyObject* key = nullptr;
      if (PyDict_Next(value, &position, &key, &item) == 0) return false;
      if (!match(at, key, framework, call)) return false;
    } else {
      item = node.kind == Kind::List ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i);
      if (item == nullptr) throw nb::python_error();
    }
    if (!match(at, item, framework, call)) return false;
  }
  return true;
}

}  // namespace kernship::core
