// Synchronisation between warps, between the blocks of a cluster, and between launches.
// Shared memory is named by 32-bit addresses throughout.
#pragma once

#include "numbers.cuh"

namespace kernship {

// Aligned as swizzled tiles need, provided that the kernel has no static shared memory.
extern __shared__ __align__(1024) unsigned char dynamic_shared[];

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ T* shared_pointer(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// The shuffle tells the compiler that the whole warp agrees, which keeps addresses uniform.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

__device__ inline int lane_index() { return threadIdx.x % 32; }

// True in one lane, the same at every call. The whole warp must call it.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// Barrier 0 is __syncthreads'.
__device__ inline void named_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void named_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Orders no memory, and so does not wait for this thread's stores to land.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block, which must not have exited.
__device__ inline u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Between a thread's own stores to shared memory and the barrier after which TMA or wgmma use it.
__device__ inline void fence_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// In a kernel launched with `pdl`, before a thread first touches global memory. It also lets the
// next launch begin its own prologue.
__device__ inline void follow_previous_launch() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// For a whole warpgroup. The block's total may not exceed what it was launched with.
template <int Count>
__device__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// An mbarrier: 8 bytes, whose phase ends when its arrivals and its expected bytes are all in.
struct Barrier {
  u32 address;

  // One thread does this; `publish_barriers` must follow.
  __device__ void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_in(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank))
                 : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Until the phase of that parity has ended. A new barrier lets parity 1 through.
  __device__ void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        " @!p bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Every thread of the block, or of the cluster, calls it.
template <bool Cluster = false>
__device__ void publish_barriers() {
  fence_for_async();
  if constexpr (Cluster) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    cluster_meet();
  } else {
    __syncthreads();
  }
}

// A thread's place in a ring of buffers that a producer fills and consumers drain.
template <int Stages>
struct Ring {
  static constexpr int kBytes = 16 * Stages;

  u32 barriers;
  u32 stage = 0;
  u32 parity = 0;

  __device__ void init(u32 producers, u32 consumers) const {
    for (u32 i = 0; i < Stages; ++i) {
      Ring{barriers, i}.full().init(producers);
      Ring{barriers, i}.empty().init(consumers);
    }
  }

  __device__ Barrier full() const { return {barriers + 16 * stage}; }
  __device__ Barrier empty() const { return {barriers + 16 * stage + 8}; }
  __device__ void wait_full() const { full().wait(parity); }
  __device__ void wait_empty() const { empty().wait(parity ^ 1); }

  __device__ void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
};

}  // namespace kernship
