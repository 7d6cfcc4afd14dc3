// Copies by the tensor memory accelerator. One thread issues each. Coordinates go innermost first.
#pragma once

#include <cuda.h>

#include "barriers.cuh"

namespace kernship {

// Where 16-byte chunk `chunk` of a row lies in a tile of 128-byte rows with the 128-byte swizzle.
// The tile must be aligned to 1024 bytes.
__device__ inline u32 swizzled(u32 row, u32 chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define KERNSHIP_LOAD(rank) \
  "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define KERNSHIP_STORE(rank) "cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group"

// What lies outside the tensor reads as zero, and still counts towards the barrier's bytes.
template <class... Coordinates>
__device__ void load_tile(u32 to, Barrier done, const CUtensorMap& map, Coordinates... at) {
  constexpr int kRank = sizeof...(at);
  static_assert(2 <= kRank && kRank <= 5);
  const int c[5] = {static_cast<int>(at)...};
  if constexpr (kRank == 2) {
    asm volatile(KERNSHIP_LOAD(2) " [%0], [%2, {%3, %4}], [%1];" ::"r"(to), "r"(done.address),
                 "l"(&map), "r"(c[0]), "r"(c[1])
                 : "memory");
  } else if constexpr (kRank == 3) {
    asm volatile(KERNSHIP_LOAD(3) " [%0], [%2, {%3, %4, %5}], [%1];" ::"r"(to), "r"(done.address),
                 "l"(&map), "r"(c[0]), "r"(c[1]), "r"(c[2])
                 : "memory");
  } else if constexpr (kRank == 4) {
    asm volatile(KERNSHIP_LOAD(4) " [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(to),
                 "r"(done.address), "l"(&map), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3])
                 : "memory");
  } else {
    asm volatile(KERNSHIP_LOAD(5) " [%0], [%2, {%3, %4, %5, %6, %7}], [%1];" ::"r"(to),
                 "r"(done.address), "l"(&map), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4])
                 : "memory");
  }
}

// To the same place, and the same barrier, in each of the cluster's `Blocks` blocks.
template <int Blocks>
__device__ void multicast_tile(u32 to, Barrier done, const CUtensorMap& map, int x, int y, int z) {
  asm volatile(KERNSHIP_LOAD(3) ".multicast::cluster [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
               "r"(done.address), "l"(&map), "r"(x), "r"(y), "r"(z),
               "h"(static_cast<unsigned short>((1 << Blocks) - 1))
               : "memory");
}

// Both addresses and the size must be multiples of 16.
__device__ inline void load_bytes(u32 to, Barrier done, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::
          "r"(to),
      "r"(done.address), "l"(from), "r"(bytes)
      : "memory");
}

// What lies outside the tensor is dropped. Each store is a group of its own for `wait_for_stores`.
template <class... Coordinates>
__device__ void store_tile(u32 from, const CUtensorMap& map, Coordinates... at) {
  constexpr int kRank = sizeof...(at);
  static_assert(2 <= kRank && kRank <= 4);
  const int c[4] = {static_cast<int>(at)...};
  if constexpr (kRank == 2) {
    asm volatile(KERNSHIP_STORE(2) " [%1, {%2, %3}], [%0];" ::"r"(from), "l"(&map), "r"(c[0]),
                 "r"(c[1])
                 : "memory");
  } else if constexpr (kRank == 3) {
    asm volatile(KERNSHIP_STORE(3) " [%1, {%2, %3, %4}], [%0];" ::"r"(from), "l"(&map), "r"(c[0]),
                 "r"(c[1]), "r"(c[2])
                 : "memory");
  } else {
    asm volatile(KERNSHIP_STORE(4) " [%1, {%2, %3, %4, %5}], [%0];" ::"r"(from), "l"(&map),
                 "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3])
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

#undef KERNSHIP_LOAD
#undef KERNSHIP_STORE

// Until all but this thread's last `Pending` stores have read their shared memory. A thread must
// wait for all of them before it exits.
template <int Pending>
__device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace kernship
