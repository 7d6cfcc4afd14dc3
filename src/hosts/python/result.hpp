// Nests an op's output tensors as the Python function nested them.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "hosts/python/call.hpp"

namespace kernship::core {

// A list of steps that each make one value. Values are numbered tensors first, and then steps.
class Result {
 public:
  // Without operands the object is a constant. With them it is called on those earlier values,
  // except that `tuple` and `list` take them as items, and `dict` as keys and values in turn.
  // An integer that is called stands for the one of `build`'s `objects` at that position.
  using Step = std::pair<nb::object, std::optional<std::vector<size_t>>>;

  Result(size_t num_tensors, std::vector<Step> steps, size_t root);

  [[nodiscard]] nb::object build(std::span<const nb::object> tensors,
                                 std::span<PyObject* const> objects = {}) const {
    return root_ < num_tensors_ ? tensors[root_] : run_steps(tensors, objects);
  }
  [[nodiscard]] size_t num_tensors() const { return num_tensors_; }

 private:
  [[nodiscard]] nb::object run_steps(std::span<const nb::object> tensors,
                                     std::span<PyObject* const> objects) const;

  size_t num_tensors_;
  std::vector<Step> steps_;
  size_t root_;
};

void bind_result(nb::module_& module);

}  // namespace kernship::core
