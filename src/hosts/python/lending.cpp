#include "hosts/python/lending.hpp"

#include <kernship/kernship.h>

#include <utility>

namespace kernship::core {
namespace {

thread_local uint64_t lent = 0;

}  // namespace

uint64_t lend_random_state(uint64_t address) { return std::exchange(lent, address); }

extern "C" KS_API uint64_t kernship_lent_random_state() { return lent; }

}  // namespace kernship::core
