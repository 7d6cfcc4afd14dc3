// The shape of a call's arguments: containers, constants and open places.
#pragma once

#include <vector>

#include "hosts/python/framework.hpp"

namespace kernship::core {

enum class Leaf : uint8_t { Tensor, Int, Float };

// Built from a model: the Python value itself, with a `Leaf` wherever something varies. A `...`
// in the model matches any object, which is left for a `Guard` to check.
class Pattern {
 public:
  explicit Pattern(nb::handle model) { add(model); }

  // For a model that is a tuple: whether `items` fit it, in which case `call` holds its leaves.
  bool match(std::span<PyObject* const> items, const Framework& framework, Call& call) const;

  [[nodiscard]] size_t num_tensors() const { return num_tensors_; }
  [[nodiscard]] size_t num_scalars() const { return num_scalars_; }

 private:
  enum class Kind : uint8_t { Tensor, Int, Float, Constant, Object, Tuple, List, Dict };

  // A container's items follow it. Each of a dict's is a constant key and then a value.
  struct Node {
    Kind kind;
    size_t number;     // a leaf's index among the tensors or the scalars; a container's length
    nb::object value;  // a constant; a container's type
  };
  using Cursor = const Node*;

  void add(nb::handle model);
  static bool match(Cursor& at, PyObject* value, const Framework& framework, Call& call);

  std::vector<Node> nodes_;
  size_t num_tensors_ = 0;
  size_t num_scalars_ = 0;
};

}  // namespace kernship::core
