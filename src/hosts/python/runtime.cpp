#include "hosts/python/bindings.hpp"
#include "hosts/python/lending.hpp"
#include "op/binding.hpp"
#include "runtime/driver.hpp"

namespace kernship::core {
namespace {

using Sizes = std::vector<int64_t>;
// Address, DLPack type code, bits, CUDA device (-1 for the CPU), sizes, strides.
using TensorTuple = std::tuple<uintptr_t, uint8_t, uint8_t, int32_t, Sizes, Sizes>;
using Number = std::variant<int64_t, double>;
// Sizes, strides, and the offset in bytes into the input that an output is a view of.
using LayoutTuple = std::tuple<Sizes, Sizes, int64_t>;

std::vector<DLTensor> tensors_of(std::vector<TensorTuple>& tuples) {
  std::vector<DLTensor> tensors;
  tensors.reserve(tuples.size());
  for (auto& [address, code, bits, device, sizes, strides] : tuples) {
    if (sizes.size() != strides.size()) fail(KS_BAD_ARGUMENT, "expected one stride per size");
    tensors.push_back({std::bit_cast<void*>(address),
                       {device < 0 ? kDLCPU : kDLCUDA, std::max(device, 0)},
                       static_cast<int32_t>(sizes.size()),
                       dlpack_dtype(code, bits),
                       sizes.data(),
                       strides.data(),
                       0});
  }
  return tensors;
}

struct Call {
  Call(std::vector<TensorTuple>& tuples, const std::vector<Number>& numbers)
      : tensors(tensors_of(tuples)) {
    for (const Number& number : numbers) {
      const auto* whole = std::get_if<int64_t>(&number);
      scalars.push_back(whole != nullptr ? ks_scalar{0, *whole, 0}
                                         : ks_scalar{1, 0, std::get<double>(number)});
    }
  }
  [[nodiscard]] Arguments arguments() const { return {tensors, scalars}; }

  std::vector<DLTensor> tensors;
  std::vector<ks_scalar> scalars;
};

std::vector<LayoutTuple> layouts_of(const Binding& binding) {
  std::vector<LayoutTuple> layouts;
  for (size_t i = 0; i < binding.op().outputs.size(); ++i) {
    const ks_layout layout = binding.output_layout(i);
    layouts.emplace_back(Sizes(layout.shape, layout.shape + layout.ndim),
                         Sizes(layout.strides, layout.strides + layout.ndim), layout.byte_offset);
  }
  return layouts;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Binding>(module, "Binding")
      .def(nb::init<std::shared_ptr<const Op>>())
      .def("infer",
           [](Binding& binding, std::vector<TensorTuple> tensors,
              const std::vector<Number>& scalars) {
             binding.bind(Call(tensors, scalars).arguments());
             static_cast<void>(binding.variant());
             return layouts_of(binding);
           })
      .def("variant", &Binding::variant,
           "The index of the variant of the call that was bound last.")
      .def(
          "refusal",
          [](Binding& binding, const std::vector<Number>& scalars) {
            std::vector<TensorTuple> tensors;
            binding.bind(Call(tensors, scalars).arguments());
            return binding.op().variants.at(binding.first_that_holds()).refusal;
          },
          "Why an op with no tensors refuses these scalars; empty if it accepts them.")
      .def(
          "value",
          [](const Binding& binding, uint32_t expr) -> std::optional<int64_t> {
            if (expr >= binding.op().exprs.size()) throw nb::index_error();
            return binding.defined(expr) ? std::optional(binding.integer(expr)) : std::nullopt;
          },
          "An integer expression's value in the call that was bound last; None if undefined.");
  module.def("lend_random_state", lend_random_state,
             "Takes a device address, or 0 for none, and returns the one that was lent before.");
  module.def("device_info", [](int ordinal) {
    const Device device = Device::open(ordinal);
    return std::tuple(device.name, device.arch, device.multiprocessors, device.max_shared_bytes);
  });
}

}  // namespace kernship::core
