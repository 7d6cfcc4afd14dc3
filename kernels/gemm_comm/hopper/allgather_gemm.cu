// The spare warps send this rank's rows to the others, while the block multiplies those rows. Then
// it goes on to the rows that have come. A packet is 64 rows of a stage, swizzled as TMA would.
#include "_exchange.cuh"

using namespace kernship;

template <class P, class T>
struct Gather : Matrices<P, T> {
  static constexpr bool kFollows = false;

  Exchange<P> exchange;
  RankSchedule<P> schedule;
  const T* x;
  i64 pitch;
  int depth, blocks;

  // Eight elements, with zeros for those outside.
  __device__ Vector<T> chunk_at(int row, int k) const {
    const T* const from = x + (i64{blockIdx.y} * schedule.rows + row) * pitch + k;
    if (row >= schedule.rows) return {};
    if (k + 8 <= depth) return Vector<T>::load(from);
    return Vector<T>::of([&](int i) { return k + i < depth ? static_cast<float>(from[i]) : 0; });
  }

  // First to the rank that needs these rows first.
  __device__ void assist(int warp) const {
    if (exchange.post().muted) return;
    const int line = lane_index() / 8, chunk = lane_index() % 8;
    for (int distance = exchange.ranks - 1; distance > 0; --distance) {
      for (u32 packet = 3 * blockIdx.x + warp; packet < exchange.packets; packet += 3 * gridDim.x) {
        const int row = packet / blocks * 64, k = packet % blocks * 64 + 8 * chunk;
        Slot* const slot = exchange.outgoing(distance, packet);
#pragma unroll 1
        for (int r = line; r < 64; r += 8) {
          const Vector<T> first = chunk_at(row + r, k), second = chunk_at(row + r + 4, k);
          first.store(slot->data + swizzled(r, chunk));
          second.store(slot->data + swizzled(r + 4, chunk));
        }
        exchange.send(slot);
      }
    }
  }

  template <int Depth>
  __device__ auto loader(const Tile& tile) const {
    const int row = schedule.own_row(tile), distance = schedule.distance(tile);
    const int first = row / 64 * blocks;
    const Slot* slots = nullptr;
    if (distance > 0) {
      for (int i = lane_index(); i < P::kGroups * blocks; i += 32) {
        if (!exchange.received(distance, first + i)) lost() = 1;
      }
      __syncwarp();
      asm volatile("fence.proxy.async.global;" ::: "memory");
      slots = exchange.incoming(distance, first);
    }
    return [this, slots, row, block = 0](u32 to, Barrier done) mutable {
      if (slots) {
#pragma unroll
        for (int group = 0; group < P::kGroups; ++group) {
          load_bytes(to + group * kPacketBytes, done, slots + 2 * (group * blocks + block),
                     kPacketBytes);
        }
      } else {
        load_tile(to, done, this->left, Depth * block, blockIdx.y * schedule.rows + row);
      }
      return make_int2(Depth * block++, blockIdx.y);
    };
  }

  // The loader sets it before it fills a stage with what a slot happened to hold.
  static __device__ volatile u32& lost() { return Exchange<P>::post().lost; }

  __device__ void store(Staging<P::kSlabs>& staging, const Tile& tile, int warp,
                        float (&sums)[P::kColumns / 2]) const {
    if (lost()) {
#pragma unroll
      for (int i = 0; i < P::kColumns / 2; ++i) sums[i] = kNaN;
    }
    Matrices<P, T>::store(staging, tile, warp, sums);
  }
};

using Buffer = unsigned char*;

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    allgather_gemm(const __grid_constant__ CUtensorMap x_map,
                   const __grid_constant__ CUtensorMap weight,
                   const __grid_constant__ CUtensorMap y_map, T* y, int y_rows, int width,
                   int blocks, int rows, int packets, int first_rank, int ranks, int timeout_us,
                   Buffer b0, Buffer b1, Buffer b2, Buffer b3, Buffer b4, Buffer b5, Buffer b6,
                   Buffer b7, const T* x, i64 pitch, int depth, const T* bias) {
  const int rank = first_rank + blockIdx.y;
  const u64 sizes = Exchange<P>::template sizes_of<T>(true, rows, depth, ranks);
  const Exchange<P> exchange{rank, ranks, packets, sizes, timeout_us};
  const RankSchedule<P> schedule{rows, P::across(width), rank, ranks, 0};
  if (threadIdx.x == 0) exchange.open(b0, b1, b2, b3, b4, b5, b6, b7);
  const Gather<P, T> route{
      {x_map, {y_map, y, width}, y_rows}, exchange, schedule, x, pitch, depth, blocks};
  matmul<P>(route, weight, blocks, schedule,
            PlainProduct<T, P>{bias ? bias + blockIdx.y * width : nullptr});
}
