// A softmax that runs over tiles of scores in wgmma's layout, where a thread has part of two rows.
#pragma once

#include "hopper/wgmma.cuh"

namespace kernship {

// Each row keeps its columns below `ends`, as counted from the thread's own first column.
template <int Count>
__device__ void mask(float (&scores)[Count], const int (&ends)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? scores[i] : -kInfinity;
  }
}

// A weight is 2^(scale * score - shift), for a positive scale. A row's shift follows its maximum
// only once that is over `Slack` ahead, so that most tiles need no shuffle and rescale nothing.
template <int Slack>
struct Softmax {
  static_assert(0 <= Slack && Slack <= 8, "weights must stay far below fp16's largest number");

  // Finite, so that a row whose scores are all masked so far has weights of zero and not NaN.
  static constexpr float kLowest = -3.4028234e38f;

  float shifts[2] = {kLowest, kLowest};
  float totals[2] = {};  // over this thread's columns
  float factors[2];      // for what was summed before the shifts last moved

  // Turns scores into weights. True, in the whole warp, if earlier sums need `rescale`.
  template <int Count>
  __device__ bool weigh(float (&scores)[Count], float scale) {
    float tops[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < Count; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      tops[row] = fmaxf(even, odd);
    }
    const auto ahead = [&](int row) { return fmaf(tops[row], scale, -shifts[row]) > Slack; };
    const bool moves = __any_sync(kAllLanes, ahead(0) | ahead(1));
    if (moves) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        tops[row] = warp_reduce<4>(tops[row], [](float a, float b) { return fmaxf(a, b); });
        // Rounded down, so that a score too large for fp32 to place overflows, and never vanishes.
        const float top = __fmul_rd(tops[row], scale);
        // Row by row, or a result's rounding would depend on other sequences' queries.
        const float shift = ahead(row) ? top : shifts[row];
        factors[row] = fast_exp2(shifts[row] - shift);
        totals[row] *= factors[row];
        shifts[row] = shift;
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int row = i / 2 % 2;
      scores[i] = fast_exp2(fmaf(scores[i], scale, -shifts[row]));
      totals[row] += scores[i];
    }
    return moves;
  }

  template <int Count>
  __device__ void rescale(float (&sums)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= factors[i / 2 % 2];
  }
};

// Over a row's four threads. The approximate division gives zero for a total over 2^126, which huge
// scores can reach, and zeros would pass for a result.
__device__ inline float inverse_of_total(float own) {
  const float total = warp_reduce<4>(own, Sum{});
  return total > 0x1p126f ? kNaN : __fdividef(1, total);
}

}  // namespace kernship
