// Takes a Python call to the first op that accepts it. Whatever fits none goes on to Python.
#include <memory>
#include <vector>

#include "hosts/python/callee.hpp"
#include "hosts/python/guard.hpp"

namespace kernship::core {
namespace {

// Within a capture, a jitted function is only more of the code that is being traced.
thread_local bool capturing = false;
int captures = 0;  // on all threads; cheaper to ask first, and guarded by the GIL

class Dispatcher {
 public:
  Dispatcher(std::shared_ptr<const Framework> framework, bool refuses_gradients)
      : framework_(std::move(framework)), refuses_gradients_(refuses_gradients) {}

  // `model` has the positional arguments and then one for each keyword.
  size_t add_form(const nb::tuple& model, const nb::tuple& keywords) {
    forms_.push_back(std::make_shared<Form>(Form{Pattern(model), keywords, keywords.size(), {}}));
    return forms_.size() - 1;
  }

  // The callee is used only while `guard`, if there is one, holds.
  void add_callee(size_t form, std::shared_ptr<Callee> callee, std::shared_ptr<Guard> guard) {
    auto& groups = forms_.at(form)->groups;
    auto found = std::ranges::find(groups, guard, &Group::guard);
    if (found == groups.end()) {
      found = groups.insert(groups.end(), std::make_shared<Group>(Group{std::move(guard), {}}));
    }
    (*found)->callees.push_back(std::move(callee));
  }

  // Null, with nothing launched, if no op accepts the call.
  // `held` is for the callees that have no guard to find their tensors.
  nb::object call(PyObject* const* arguments, size_t positional, PyObject* keywords,
                  std::span<PyObject* const> held = {}) const {
    if (captures > 0 && capturing) return {};
    const size_t named = keywords == nullptr ? 0 : PyTuple_Size(keywords);
    // By index, since other threads may add to these lists whenever the GIL is released.
    for (size_t i = 0; i < forms_.size(); ++i) {  // NOLINT(modernize-loop-convert)
      const Form& form = *forms_[i];
      if (form.named != named || (named > 0 && !form.keywords.equal(nb::handle(keywords))))
        continue;
      Call call(form.pattern.num_tensors(), form.pattern.num_scalars());
      if (!form.pattern.match({arguments, positional + named}, *framework_, call)) continue;
      if (refuses_gradients_ && framework_->needs_gradients(call)) return {};
      for (size_t j = 0; j < form.groups.size(); ++j) {  // NOLINT(modernize-loop-convert)
        call.held = held;
        nb::object result =
            form.groups[j]->try_call({arguments, positional + named}, *framework_, call);
        if (result.is_valid()) return result;
      }
    }
    return {};
  }

  [[nodiscard]] nb::object call(const nb::tuple& arguments, const nb::tuple& keywords,
                                const nb::tuple& held) const {
    const Items items(arguments, keywords);
    const Items held_items(held, nb::tuple());
    nb::object result = call(items.all().data(), arguments.size() - keywords.size(), keywords.ptr(),
                             held_items.all());
    return result.is_valid() ? result : nb::not_implemented();
  }

  // Whether a call has a form's keywords, structure and constants. Nothing runs.
  [[nodiscard]] bool has_form(size_t index, const nb::tuple& arguments,
                              const nb::tuple& keywords) const {
    const std::shared_ptr<const Form> form = forms_.at(index);
    Call call(form->pattern.num_tensors(), form->pattern.num_scalars());
    return form->keywords.equal(keywords) &&
           form->pattern.match(Items(arguments, keywords).all(), *framework_, call);
  }

 private:
  // A tuple of arguments, laid out as the interpreter passes them.
  struct Items : Scratch<PyObject*> {
    Items(const nb::tuple& arguments, const nb::tuple& keywords) : Scratch(arguments.size()) {
      if (keywords.size() > arguments.size()) throw nb::value_error("too many keywords");
      std::ranges::transform(arguments, all().begin(), &nb::handle::ptr);
    }
  };

  // The callees that were captured in one Python state.
  struct Group {
    std::shared_ptr<Guard> guard;
    std::vector<std::shared_ptr<Callee>> callees;

    [[nodiscard]] nb::object try_call(std::span<PyObject* const> arguments,
                                      const Framework& framework, Call& call) const {
      FoundObjects found;
      if (guard && !guard->holds(arguments, call.objects.all(), found)) return {};
      if (!found.all().empty()) {
        call.held = found.all();
        if (needs_gradients(framework, call)) return {};
      }
      for (size_t i = 0; i < callees.size(); ++i) {  // NOLINT(modernize-loop-convert)
        if (nb::object result = callees[i]->try_call(call); result.is_valid()) return result;
      }
      return {};
    }

    [[nodiscard]] bool needs_gradients(const Framework& framework, const Call& call) const {
      const auto flagged = [&](PyObject* tensor) { return framework.requires_grad(tensor); };
      return framework.grad_enabled.is_true() &&
             std::ranges::any_of(call.held.first(callees[0]->num_held()), flagged);
    }
  };

  struct Form {
    Pattern pattern;
    nb::tuple keywords;
    size_t named;
    std::vector<std::shared_ptr<Group>> groups;
  };

  std::shared_ptr<const Framework> framework_;
  bool refuses_gradients_;
  std::vector<std::shared_ptr<Form>> forms_;
};

nb::object call_in_python(nb::handle self, PyObject* const* arguments, size_t positional,
                          PyObject* keywords) {
  const nb::object method = self.attr("__call__");
  return checked(PyObject_Vectorcall(method.ptr(), arguments, positional, keywords));
}

PyObject* shortcut(PyObject* self, PyObject* const* arguments, size_t flagged,
                   PyObject* keywords) noexcept {
  static PyObject* const name = PyUnicode_InternFromString("_dispatcher");
  static const nb::handle dispatcher_type = nb::type<Dispatcher>();
  const size_t positional = flagged & ~PY_VECTORCALL_ARGUMENTS_OFFSET;
  try {
    const nb::object dispatcher = checked(PyObject_GenericGetAttr(self, name));
    nb::object result;
    if (dispatcher.type().is(dispatcher_type)) {
      result = nb::inst_ptr<Dispatcher>(dispatcher)->call(arguments, positional, keywords);
    }
    if (!result.is_valid()) result = call_in_python(self, arguments, positional, keywords);
    return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Failure& failure) {
    set_python_error(failure);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

struct Instance {
  PyObject head;
  vectorcallfunc vectorcall;
};

PyObject* new_instance(PyTypeObject* type, PyObject* /*arguments*/, PyObject* /*keywords*/) {
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self != nullptr) reinterpret_cast<Instance*>(self)->vectorcall = shortcut;
  return self;
}

// The subclass keeps the base's __call__, which is what tracers such as torch.compile read. The
// interpreter itself prefers the vectorcall slot.
nb::object with_shortcut(const nb::type_object& base) {
  if (nb::cast<size_t>(base.attr("__basicsize__")) != sizeof(PyObject)) {
    throw nb::type_error("the class must be a plain one, without slots");
  }
  static std::array<PyMemberDef, 2> members{
      {{"__vectorcalloffset__", Py_T_PYSSIZET, offsetof(Instance, vectorcall), Py_READONLY,
        nullptr}}};
  std::array<PyType_Slot, 3> slots{
      {{Py_tp_new, reinterpret_cast<void*>(new_instance)}, {Py_tp_members, members.data()}}};
  PyType_Spec spec{"kernship.Jitted", sizeof(Instance), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL, slots.data()};
  return checked(PyType_FromSpecWithBases(&spec, base.ptr()));
}

}  // namespace

void bind_dispatch(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<std::shared_ptr<const Framework>, bool>(), "framework"_a, "refuses_gradients"_a)
      .def("add_form", &Dispatcher::add_form, "model"_a, "keywords"_a)
      .def("has_form", &Dispatcher::has_form, "form"_a, "arguments"_a, "keywords"_a)
      .def("add_callee", &Dispatcher::add_callee, "form"_a, "callee"_a,
           "guard"_a.none() = nb::none())
      .def("call",
           nb::overload_cast<const nb::tuple&, const nb::tuple&, const nb::tuple&>(
               &Dispatcher::call, nb::const_),
           "arguments"_a, "keywords"_a, "held"_a = nb::tuple(),
           "NotImplemented if no op accepts the call.");
  module.def("with_shortcut", with_shortcut,
             "A subclass whose calls try the instance's `_dispatcher` before `__call__`.");
  module.def("is_capturing", [] { return capturing; });
  module.def("set_capturing", [](bool on) {
    captures += static_cast<int>(on) - static_cast<int>(capturing);
    return std::exchange(capturing, on);
  });
}

}  // namespace kernship::core
