// A product in e4m3 whose scales change with every 128 elements of depth, which is one stage.
#include "hopper/matmul.cuh"

using namespace kernship;

// The tensor cores keep only about 14 bits of an fp8 sum, so each stage starts from zero and is
// added in float32. While one warpgroup adds, the other has the tensor cores.
template <class P>
struct ScaledProduct {
  using Element = __nv_fp8_e4m3;
  static constexpr bool kAssisted = true;
  static constexpr int kParts = P::kColumns / 128;

  struct Scales {
    float of_rows[P::kRows];
    float of_parts[2];
  };

  const float* x_scales;
  const float* weight_scales;
  int rows;

  static __device__ Scales& scales_at(u32 stage) {
    return reinterpret_cast<Scales*>(dynamic_shared + P::kMore)[stage];
  }

  // A stage's scales are a column, which TMA cannot load.
  __device__ void assist(Ring<P::kStages> ring, int blocks, int width,
                         DenseSchedule<P> schedule) const {
    const int lane = lane_index();
    for (Tile tile; schedule.next(tile);) {
      const int part = min(tile.column * P::kColumns + 128 * (lane % kParts), width - 1) / 128;
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ring.advance()) {
        float of_rows[P::kRows / 32];
#pragma unroll
        for (int i = 0; i < P::kRows / 32; ++i) {
          of_rows[i] = x_scales[min(tile.row + 32 * i + lane, rows - 1) * blocks + block];
        }
        const float of_part = weight_scales[i64{part} * blocks + block];
        ring.wait_empty();
        Scales& scales = scales_at(ring.stage);
#pragma unroll
        for (int i = 0; i < P::kRows / 32; ++i) scales.of_rows[32 * i + lane] = of_rows[i];
        if (lane < kParts) scales.of_parts[lane] = of_part;
        __syncwarp();
        if (lane == 0) ring.full().arrive();
      }
    }
  }

  __device__ void operator()(float (&sums)[P::kColumns / 2], Feed<P>& feed, int blocks, int row,
                             int, int) const {
    const u32 own = u32(row) % P::kRows + lane_index() / 4;
    for (int block = 0; block < blocks; ++block, feed.ring.advance()) {
      feed.ring.wait_full();
      const Scales& given = scales_at(feed.ring.stage);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float unscaled[64];
        wgmma_begin(unscaled);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          wgmma<Element>(unscaled, feed.left().step(k), feed.right(128 * part).step(k), k > 0);
        }
        wgmma_commit();
        float scales[2] = {given.of_rows[own] * given.of_parts[part],
                           given.of_rows[own + 8] * given.of_parts[part]};
        wgmma_wait<0>(unscaled, scales);
        if (part == kParts - 1) {
          __syncwarp();
          feed.release(feed.ring.empty());
        }
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[64 * part + i] += unscaled[i] * scales[i / 2 % 2];
        pin(sums);  // or the next part would start first, in registers that there is no room for
      }
    }
  }
};

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    gemm_fp8_blockwise(const __grid_constant__ CUtensorMap x,
                       const __grid_constant__ CUtensorMap weight,
                       const __grid_constant__ CUtensorMap y_map, T* y, int rows, int width,
                       int blocks, const float* x_scales, const float* weight_scales) {
  matmul<P>(Matrices<P, T>{x, {y_map, y, width}, rows}, weight, blocks,
            DenseSchedule<P>{rows, P::across(width)},
            ScaledProduct<P>{x_scales, weight_scales, rows});
}
