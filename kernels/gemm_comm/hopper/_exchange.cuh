// Packets between ranks. A rank writes into its peers' buffers, and waits only on its own.
//
// A packet has one slot for even calls and one for odd ones. That is enough: a rank sends in a call
// only if it heard from every peer in the one before, so each has finished the call before that.
// It is also why a rank that has failed sends no more, and why these launches do not use `pdl`.
#pragma once

#include "hopper/matmul.cuh"

namespace kernship {

// _exchange.py mirrors the sizes.
constexpr int kMaxRanks = 8, kPacketBytes = 8192;

// Its size does not depend on the call's, so that old data can never pass for `call`.
struct Slot {
  unsigned char data[kPacketBytes];
  u64 call;
  u64 label;
  unsigned char rest_of_line[112];
};

// A buffer starts with one, and slots follow.
struct Header {
  u32 failed;
  u32 started;  // blocks of the current call
  u64 calls;
  unsigned char rest_of_line[112];
};

// In each block's shared memory.
struct Post {
  Header* buffers[kMaxRanks];
  u64 call;  // from 1
  u32 muted;
  u32 lost;  // whether a wait of this block has failed
};

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <class P>
struct Exchange {
  int rank, ranks;
  int packets;  // from one rank to another
  u64 sizes;    // on which the ranks must agree
  int timeout_us;

  template <class T>
  static __device__ u64 sizes_of(bool gathers, int rows, int columns, int ranks) {
    return u64(rows) << 36 | u64(columns) << 10 | ranks << 6 | kSame<T, __half> << 5 | gathers << 4;
  }

  static __device__ Post& post() {
    return *shared_pointer<Post>(shared_address(dynamic_shared) + P::kMore);
  }

  // By one thread of each block, before a barrier. The last to come counts the call.
  template <class... Buffers>
  __device__ void open(Buffers... buffers) const {
    int index = 0;
    ((post().buffers[index++] = reinterpret_cast<Header*>(buffers)), ...);
    volatile Header* const own = post().buffers[rank];
    post().call = own->calls + 1, post().muted = own->failed, post().lost = 0;
    __threadfence();
    if (atomicInc(&post().buffers[rank]->started, gridDim.x - 1) == gridDim.x - 1) {
      own->calls = post().call;
    }
  }

  __device__ int peer(int distance) const {
    return rank + distance - (rank + distance < ranks ? 0 : ranks);
  }

  // Where the rank `distance` further on gets that packet from this one.
  __device__ Slot* outgoing(int distance, int packet) const {
    return slot(peer(distance), ranks - distance, packet);
  }

  // Where this rank gets that packet from the one `distance` further on.
  __device__ Slot* incoming(int distance, int packet) const { return slot(rank, distance, packet); }

  __device__ Slot* slot(int owner, int distance, int packet) const {
    Slot* const slots = reinterpret_cast<Slot*>(post().buffers[owner] + 1);
    return slots + 2 * (i64{distance - 1} * packets + packet) + post().call % 2;
  }

  // By the whole warp that wrote the data.
  __device__ void send(Slot* slot) const {
    __syncwarp();
    if (lane_index() != 0) return;
    slot->label = sizes | rank;
    asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(&slot->call), "l"(post().call) : "memory");
  }

  // Whether it came in time, and is what this rank expects. After one failure, no wait lasts.
  __device__ bool received(int distance, int packet) const {
    const Slot* const slot = incoming(distance, packet);
    volatile u32& failed = post().buffers[rank]->failed;
    for (const u64 deadline = nanoseconds() + u64{1000} * timeout_us;; __nanosleep(100)) {
      u64 call;
      asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(call) : "l"(&slot->call) : "memory");
      if (call == post().call && slot->label == (sizes | peer(distance))) return true;
      if (call == post().call || failed || nanoseconds() > deadline) break;
    }
    failed = 1;
    return false;
  }
};

// The tiles of each rank's `rows` in turn, from the rank `first` further on. Rows are counted
// through all the ranks that the launch runs, of which each has a y of the grid.
template <class P>
struct RankSchedule {
  static_assert(P::kCluster == 1);

  int rows;
  u32 across;
  int rank, ranks, first;
  u32 index = blockIdx.x;

  __device__ bool next(Tile& tile) {
    const u32 down = (rows - 1) / P::kRows + 1, turn = index / (down * across);
    if (turn >= ranks) return false;
    const int2 at = banded<2048 / P::kRows>(index - turn * down * across, down, across);
    const int begin = (blockIdx.y * ranks + (rank + first + turn) % ranks) * rows;
    tile = {int(blockIdx.y), begin + at.x * P::kRows, begin + rows, at.y};
    index += gridDim.x;
    return true;
  }

  // How much further on the rank is that the tile's rows belong to.
  __device__ int distance(const Tile& tile) const {
    return (u32(tile.end) / rows - 1 + ranks - rank) % ranks;
  }

  // The tile's first row, among those of its rank.
  __device__ int own_row(const Tile& tile) const { return tile.row - tile.end + rows; }
};

}  // namespace kernship
