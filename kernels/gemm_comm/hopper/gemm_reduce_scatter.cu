// A block first computes its tiles of other ranks' rows and sends them, and so never waits while it
// still owes something. To its tiles of this rank's rows it adds what the others sent. A packet is
// one warp's sums, in the order of its registers.
#include "_exchange.cuh"

using namespace kernship;

template <class P, class T>
struct Scatter : Matrices<P, T> {
  static constexpr bool kFollows = false;
  static constexpr int kVectors = P::kColumns / 16;  // of each lane
  static_assert(32 * 16 * kVectors == kPacketBytes);

  Exchange<P> exchange;
  RankSchedule<P> schedule;

  __device__ void store(Staging<P::kSlabs>& staging, const Tile& tile, int warp,
                        float (&sums)[P::kColumns / 2]) const {
    if (tile.row + 16 * warp >= tile.end) return;
    const int row = schedule.own_row(tile), distance = schedule.distance(tile);
    const int packet = (row / 16 + warp) * schedule.across + tile.column;
    if (distance > 0) return send(exchange.outgoing(distance, packet), sums);
#pragma unroll 1
    for (int from = 1; from < exchange.ranks; ++from) {
      const bool came = __all_sync(kAllLanes, exchange.received(from, packet));
      add(sums, exchange.incoming(from, packet), came ? 1 : kNaN);
    }
    const int begin = blockIdx.y * schedule.rows;
    Matrices<P, T>::store(staging, {0, begin + row, begin + schedule.rows, tile.column}, warp,
                          sums);
  }

  __device__ void send(Slot* slot, const float (&sums)[P::kColumns / 2]) const {
    if (exchange.post().muted) return;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto vector = Vector<T>::of([&](int i) { return sums[8 * v + i]; });
      vector.store(slot->data + 16 * (32 * v + lane_index()));
    }
    exchange.send(slot);
  }

  static __device__ void add(float (&sums)[P::kColumns / 2], const Slot* slot, float factor) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto vector = Vector<T>::load(slot->data + 16 * (32 * v + lane_index()));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[8 * v + i] = fmaf(vector[i], factor, sums[8 * v + i]);
    }
  }
};

using Buffer = unsigned char*;

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    gemm_reduce_scatter(const __grid_constant__ CUtensorMap x,
                        const __grid_constant__ CUtensorMap weight,
                        const __grid_constant__ CUtensorMap y_map, T* y, int y_rows, int width,
                        int blocks, int rows, int packets, int first_rank, int ranks,
                        int timeout_us, Buffer b0, Buffer b1, Buffer b2, Buffer b3, Buffer b4,
                        Buffer b5, Buffer b6, Buffer b7) {
  const int rank = first_rank + blockIdx.y;
  const u64 sizes = Exchange<P>::template sizes_of<T>(false, rows, width, ranks);
  const Exchange<P> exchange{rank, ranks, packets, sizes, timeout_us};
  const RankSchedule<P> schedule{rows, P::across(width), rank, ranks, 1};
  if (threadIdx.x == 0) exchange.open(b0, b1, b2, b3, b4, b5, b6, b7);
  matmul<P>(Scatter<P, T>{{x, {y_map, y, width}, y_rows}, exchange, schedule}, weight, blocks,
            schedule, PlainProduct<T, P>{nullptr});
}
