// Lends a random state to the ops that this thread runs, in whichever host. See runtime/random.hpp.
#pragma once

#include <cstdint>

namespace kernship::core {

// Takes a device address, or 0 for none, and returns the one that was lent before.
uint64_t lend_random_state(uint64_t address);

class RandomLoan {
 public:
  explicit RandomLoan(uint64_t address) : earlier_(lend_random_state(address)) {}
  ~RandomLoan() { lend_random_state(earlier_); }
  RandomLoan(const RandomLoan&) = delete;
  RandomLoan& operator=(const RandomLoan&) = delete;

 private:
  uint64_t earlier_;
};

}  // namespace kernship::core
