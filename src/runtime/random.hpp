// Where an op that draws random numbers gets its state.
//
// A state is two 64-bit words of device memory: a key and a counter. The op's own kernel adds 1 to
// the counter atomically, and derives the run's seeds from both words. The host does not take part,
// so each replay of a CUDA graph draws anew, and runs that share a state never draw alike.
#pragma once

#include "op/op.hpp"
#include "runtime/driver.hpp"

namespace kernship::core {

class RandomSource {
 public:
  // Does nothing for an op that draws nothing.
  RandomSource(const OpData& op, const Device& device);

  // The state that Python has lent to the calling thread, so that the run follows PyTorch's
  // generator. Without one, the device's shared state. Zero for an op that draws nothing.
  [[nodiscard]] CUdeviceptr state() const {
    const CUdeviceptr lent = lent_ == nullptr ? 0 : lent_();
    return lent == 0 ? shared_ : lent;
  }

 private:
  CUdeviceptr shared_ = 0;
  uint64_t (*lent_)() = nullptr;
};

}  // namespace kernship::core
