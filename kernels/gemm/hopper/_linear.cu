// x * weight^T + bias in 16-bit floats, optionally through SwiGLU.
#include "_skinny.cuh"
#include "hopper/matmul.cuh"

using namespace kernship;

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    many_rows(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weight,
              const __grid_constant__ CUtensorMap y_map, T* y, int rows, int width, int blocks,
              const T* bias) {
  matmul<P>(Matrices<P, T>{x, {y_map, y, width}, rows}, weight, blocks,
            DenseSchedule<P>{rows, P::across(width)}, PlainProduct<T, P>{bias});
}

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, P::kResident)
    few_rows(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weight,
             const T* bias, T* y, int rows, int width, int blocks, int splits) {
  constexpr int kHalf = P::kRows / 2, kTokensAt = 128 * P::kRows;
  if (threadIdx.x == P::kConsumers) {
    prefetch_map(weight);
    prefetch_map(x);
  }
  const auto load = [&](u32 stage, Barrier done, int block, int token, int column) {
    load_tile(stage, done, weight, 64 * block, column);
    load_tile(stage + 128 * kHalf, done, weight, 64 * block, column + (P::kGated ? width : kHalf));
    load_tile(stage + kTokensAt, done, x, 64 * block, token);
  };
  const u32 own_rows = warp_index() / 4 * 64;
  const auto multiply = [&](float (&tiles)[1][P::kTokens / 2], u32 stage) {
    auto& sums = tiles[0];
    const auto weights = Operand<false>::at(stage + 128 * own_rows);
    const auto tokens = Operand<false>::at(stage + kTokensAt);
    wgmma_begin(sums);
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma<T>(sums, weights.step(k), tokens.step(k));
    wgmma_commit();
    wgmma_wait<0>(sums);
  };
  skinny<P>(y, bias, rows, width, blocks, splits, load, multiply, [] { return 1.0f; });
}
