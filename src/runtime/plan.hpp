// A variant's steps with every expression resolved, so that only addresses remain to fill in.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "op/binding.hpp"
#include "runtime/driver.hpp"
#include "runtime/modules.hpp"

namespace kernship::core {

// Reserves room for the op's largest variant when constructed, and never allocates again.
class Plan {
 public:
  Plan(const Binding& binding, const Device& device, const Modules& modules);

  // Follows the binding's latest values. Anything that a step would be refused for is refused here.
  void update() {
    if (generation_ != binding_.generation()) rebuild();
  }

  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

  // The addresses of the inputs and outputs, for the caller to set before `enqueue`.
  [[nodiscard]] std::span<CUdeviceptr> addresses() { return addresses_; }

  void enqueue(CUdeviceptr workspace, CUstream stream);

 private:
  struct Place {
    uint32_t buffer = 0;
    int64_t offset = 0;
  };

  struct Command {
    const Step* step = nullptr;
    CUfunction function = nullptr;
    CUlaunchConfig config{};
    std::array<CUlaunchAttribute, 4> attributes{};
    size_t first_param = 0;
    Place target;
    Place source;
    size_t bytes = 0;
  };

  struct PointerParam {
    uint64_t* word = nullptr;
    Place place;
  };

  struct MapParam {
    alignas(64) CUtensorMap encoded{};
    const Step* step = nullptr;
    const TensorMap* map = nullptr;
    Place base;
    std::array<cuuint64_t, 5> sizes{};
    std::array<cuuint64_t, 5> strides{};
    CUdeviceptr encoded_for = 0;
  };

  void rebuild();
  void lay_out_temporaries(const Variant& variant);
  void add_transfer(const Step& step);
  void add_launch(const Step& step);
  [[nodiscard]] const Alternative& choose(const Step& step) const;
  bool configure(Command& command, const Alternative& launch) const;
  void add_param(const Step& step, const Alternative& launch, const Param& param);
  void encode(MapParam& param) const;
  void issue(Command& command, CUstream stream);

  [[nodiscard]] Place place(const Pointer& pointer) const {
    return {pointer.buffer(), binding_.integer(pointer.offset())};
  }
  [[nodiscard]] CUdeviceptr address(Place place) const {
    return addresses_[place.buffer] + place.offset;
  }

  const Binding& binding_;
  const Device& device_;
  const Modules& modules_;
  uint64_t generation_ = 0;
  size_t workspace_bytes_ = 0;
  std::vector<Place> temporaries_;
  std::vector<int64_t> extents_;
  std::vector<CUdeviceptr> addresses_;
  std::vector<Command> commands_;
  std::vector<uint64_t> words_;
  std::vector<void*> params_;
  std::vector<PointerParam> pointers_;
  std::vector<MapParam> maps_;
};

}  // namespace kernship::core
