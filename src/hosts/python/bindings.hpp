#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <span>

#include "op/error.hpp"

namespace kernship::core {

namespace nb = nanobind;

inline std::span<const uint8_t> span_of(const nb::bytes& bytes) {
  return {static_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

inline nb::bytes bytes_of(std::span<const uint8_t> bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

// Zero outside emulation. Guarded by the GIL.
inline uint32_t emulated_arch = 0;

// Sets the current Python exception to the subclass of kernship.Error for the failure's status.
void set_python_error(const Failure& failure);

// If a failure with this text came from interrupting an emulated launch, sets the current Python
// exception to the one that the signal handler raised, and returns true.
bool restore_interrupt(std::string_view failure);

void bind_format(nb::module_& module);
void bind_solver(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_emulation(nb::module_& module);
void bind_callee(nb::module_& module);
void bind_guard(nb::module_& module);
void bind_dispatch(nb::module_& module);

}  // namespace kernship::core
