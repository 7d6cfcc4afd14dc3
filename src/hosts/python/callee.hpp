// An op on one device, called with PyTorch's tensors and returning new ones.
#pragma once

#include <memory>
#include <vector>

#include "hosts/python/pattern.hpp"
#include "hosts/python/result.hpp"
#include "hosts/python/workspaces.hpp"
#include "runtime/context_pool.hpp"

namespace kernship::core {

class Callee {
 public:
  struct Setup {
    Allocator allocator;
    Result result;
    std::vector<nb::object> dtypes;  // of each output, then of the workspace
    nb::object view;                 // (base, dtype, sizes, strides, offset in bytes) -> tensor
    std::vector<size_t> versioned;   // buffers whose change autograd is to know of
    nb::object check_updates;        // takes the call's tensors after the run; may be null
    bool avoids_autocast;
    std::vector<size_t> same_objects;  // for each input, the first that is that object; or empty
    std::vector<bool> new_views;       // outputs that are never an input's own object; or empty
    std::vector<bool> gradient_flags;  // what each input's requires_grad must be; empty for any
    // Of each held tensor, those at sizes of 1 included. Empty where those do not matter.
    std::vector<std::vector<int64_t>> held_strides;
    nb::object new_random_state;  // () -> tensor; null for an op that draws nothing
  };

  Callee(std::shared_ptr<const Op> op, std::shared_ptr<const Framework> framework, Setup setup);

  // Null, with nothing launched, if the op does not accept this call.
  nb::object try_call(const Call& call);
  nb::object call(const Call& call);
  // Throws if the op does not accept this call.
  void check(const Call& call);

  [[nodiscard]] const Framework& framework() const { return *framework_; }
  [[nodiscard]] size_t num_held() const { return num_held_; }

 private:
  [[nodiscard]] bool is_on_its_device(const Call& call) const;
  [[nodiscard]] bool has_gradient_flags(const Call& call) const;
  [[nodiscard]] bool has_same_objects(const Call& call) const;
  // If `loud`, throws in place of giving false.
  bool hold(Context& context, const Call& call, bool loud) const;
  [[nodiscard]] PyObject* object_of(const Call& call, size_t buffer) const;
  nb::object run(Context& context, const Call& call, size_t workspace_bytes, void* stream);
  [[nodiscard]] nb::object allocate(const ks_layout& layout, nb::handle dtype, bool current,
                                    DLTensor& tensor) const;
  [[nodiscard]] nb::object view(const Call& call, const ks_layout& layout, size_t index) const;
  [[nodiscard]] nb::object view_of(nb::handle base, const ks_layout& layout, size_t index) const;

  std::shared_ptr<const Framework> framework_;
  Setup setup_;
  size_t num_outputs_;
  size_t first_held_;
  size_t num_held_;
  bool views_outputs_;
  uint32_t emulated_arch_ = emulated_arch;
  ContextPool contexts_;
  SteadyWorkspaces workspaces_;
};

}  // namespace kernship::core
