// Products with few rows, which stream the weights. Those are wgmma's 64-row operand, so that the
// tokens can be as few as 8. The blocks of a cluster split the depth, and add up their sums through
// each other's shared memory in a fixed order.
#pragma once

#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"

namespace kernship {

constexpr int kMaxSplits = 8;

// _skinny.py mirrors the sizes. With `Gated`, half of the weights' rows are gates and half values.
template <int Rows, int Tokens, int Stages, int Tiles, int Teams, int StageBytes, int Resident,
          bool Gated>
struct Skinny {
  static constexpr int kRows = Rows, kTokens = Tokens, kTiles = Tiles, kTeams = Teams;
  static constexpr int kStages = Stages, kStageBytes = StageBytes, kResident = Resident;
  static constexpr bool kGated = Gated;
  static constexpr int kResults = Gated ? kRows / 2 : kRows;
  static constexpr int kTeamWarps = Rows / 16 / Tiles;
  static constexpr int kConsumers = 32 * kTeamWarps * Teams, kThreads = kConsumers + 32;
  // Of a token's sums. The padding spreads their stores over the banks.
  static constexpr int kPitch = Teams * Rows + 4;
  static_assert(4 * Tokens * kPitch <= Stages * StageBytes && StageBytes % 1024 == 0);
};

// The sum over the cluster of the four floats at that address.
__device__ inline void gather_sums(float (&total)[4], u32 address, int splits) {
  float parts[kMaxSplits][4] = {};
#pragma unroll
  for (int rank = 0; rank < kMaxSplits; ++rank) {
    float (&part)[4] = parts[rank];
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, "
        "[%4]; }"
        : "+f"(part[0]), "+f"(part[1]), "+f"(part[2]), "+f"(part[3])
        : "r"(in_block(address, min(rank, splits - 1))), "r"(u32{rank < splits})
        : "memory");
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    total[i] = parts[0][i];
#pragma unroll
    for (int rank = 1; rank < kMaxSplits; ++rank) total[i] += parts[rank][i];
  }
}

// y = factor() * x * weight^T + bias, over `blocks` stages of depth. One thread fills a stage with
// `load(stage, barrier, block, token, column)`, and `multiply(sums, stage)` is done with it on
// return.
template <class P, class T, class Load, class Multiply, class Factor>
__device__ void skinny(T* y, const T* bias, int tokens, int width, int blocks, int splits,
                       Load load, Multiply multiply, Factor factor) {
  const u32 stages = shared_address(dynamic_shared);
  Ring<P::kStages> ring{stages + P::kStages * P::kStageBytes};
  const int warp = warp_index(), lane = lane_index(), split = cluster_rank();
  const int token = blockIdx.y * P::kTokens, column = blockIdx.x / splits * P::kResults;
  const int first = blocks * split / splits, last = blocks * (split + 1) / splits;
  if (threadIdx.x == 0) ring.init(1, P::kConsumers / 32);
  publish_barriers();
  follow_previous_launch();
  const float scale = factor();

  if (warp == P::kConsumers / 32) {
    if (elected()) {
      for (int block = first; block < last; ++block, ring.advance()) {
        ring.wait_empty();
        ring.full().arrive_expecting(P::kStageBytes);
        load(stages + ring.stage * P::kStageBytes, ring.full(), block, token, column);
      }
    }
    __syncwarp();
  } else {
    float sums[P::kTiles][P::kTokens / 2] = {};
    for (int block = first; block < last; ++block, ring.advance()) {
      ring.wait_full();
      multiply(sums, stages + ring.stage * P::kStageBytes);
      if (lane == 0) ring.empty().arrive();
    }
    named_sync(1, P::kConsumers);  // the sums take the stages' place
    float* const own = shared_pointer<float>(stages) + 2 * (lane % 4) * P::kPitch +
                       16 * P::kTiles * warp + lane / 4;
#pragma unroll
    for (int tile = 0; tile < P::kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < P::kTokens / 2; ++i) {
        own[(i / 4 * 8 + i % 2) * P::kPitch + 16 * tile + i % 4 / 2 * 8] = sums[tile][i];
      }
    }
  }
  if constexpr (P::kTeams > 1) {
    __syncthreads();
    for (int i = threadIdx.x; i < P::kTokens * P::kRows; i += P::kThreads) {
      float* const first = shared_pointer<float>(stages) + i / P::kRows * P::kPitch + i % P::kRows;
#pragma unroll
      for (int team = 1; team < P::kTeams; ++team) *first += first[team * P::kRows];
    }
  }
  cluster_sync();

  constexpr int kQuads = P::kResults / 4;
  const int count = min(tokens - token, P::kTokens) * kQuads;
  for (int item = split * P::kThreads + threadIdx.x; item < count; item += splits * P::kThreads) {
    const int row = item / kQuads, at = column + item % kQuads * 4;
    const u32 address = stages + 4 * (row * P::kPitch + at - column);
    float sums[1 + P::kGated][4];
#pragma unroll
    for (int half = 0; half <= P::kGated; ++half) {
      gather_sums(sums[half], address + half * 4 * P::kResults, splits);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float shift =
            bias ? static_cast<float>(bias[half * width + min(at + i, width - 1)]) : 0;
        sums[half][i] = fmaf(sums[half][i], scale, shift);
      }
    }
    float (&values)[4] = sums[0];
    if constexpr (P::kGated) {
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = times_sigmoid(values[i], values[i]) * sums[1][i];
    }
    T* const to = y + i64{token + row} * width + at;
    if (at + 4 <= width && reinterpret_cast<u64>(to) % 8 == 0) {
      *reinterpret_cast<uint2*>(to) = {pack<T>(values[0], values[1]),
                                       pack<T>(values[2], values[3])};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (at + i < width) to[i] = static_cast<T>(values[i]);
      }
    }
  }
  cluster_meet();  // others may still be reading this block's sums
}

}  // namespace kernship
