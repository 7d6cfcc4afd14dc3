#include <string_view>
#include <utility>

#include "emulation/host_driver.hpp"
#include "hosts/python/bindings.hpp"

namespace kernship::core {

namespace {

constexpr const char* kInterrupted = "a Python signal handler interrupted the launch";

// What the handler raised, which the driver's interface cannot carry. An owned reference.
thread_local PyObject* interrupt = nullptr;

void run_in_python(const EmulatedLaunch& launch) {
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object failure = nb::module_::import_("kernship.emulation")
                                   .attr("handle_launch")(nb::cast(launch, nb::rv_policy::copy));
    if (!failure.is_none()) throw std::runtime_error(nb::cast<std::string>(failure));
  } catch (const nb::python_error& raised) {  // a kernel's own errors come back as text
    Py_XDECREF(std::exchange(interrupt, raised.value().inc_ref().ptr()));
    throw std::runtime_error(kInterrupted);
  }
}

}  // namespace

bool restore_interrupt(std::string_view failure) {
  if (interrupt == nullptr || failure.find(kInterrupted) == std::string_view::npos) return false;
  PyErr_SetRaisedException(std::exchange(interrupt, nullptr));
  return true;
}

void bind_emulation(nb::module_& module) {
  nb::class_<EmulatedLaunch>(module, "EmulatedLaunch")
      .def_ro("entry", &EmulatedLaunch::entry)
      .def_ro("grid", &EmulatedLaunch::grid)
      .def_ro("block", &EmulatedLaunch::block)
      .def_ro("cluster", &EmulatedLaunch::cluster)
      .def_ro("shared_bytes", &EmulatedLaunch::shared_bytes)
      .def_ro("cooperative", &EmulatedLaunch::cooperative)
      .def_ro("pdl", &EmulatedLaunch::pdl)
      .def_ro("in_graph", &EmulatedLaunch::in_graph)
      .def_prop_ro("digest", [](const EmulatedLaunch& launch) { return launch.digest.hex(); })
      .def(
          "param",
          [](const EmulatedLaunch& launch, size_t index, size_t bytes) {
            return nb::bytes(launch.params[index], bytes);
          },
          "Valid only while the handler runs.");
  module.def(
      "start_emulation",
      [](uint32_t arch, int multiprocessors, int max_shared_bytes) {
        start_emulation({{arch, multiprocessors, max_shared_bytes}}, run_in_python);
        emulated_arch = arch;
      },
      "Sends launches to kernship.emulation.handle_launch, which returns None or an error's text.");
  module.def("stop_emulation", [] {
    stop_emulation();
    emulated_arch = 0;
  });
}

}  // namespace kernship::core
