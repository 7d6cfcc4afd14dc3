// A product with e2m1 weights and an e4m3 scale for each 16. They become wgmma's left operand in
// registers, exactly: the product of the two has at most six significant bits.
#include "_skinny.cuh"
#include "hopper/mma.cuh"

using namespace kernship;

// A code's bits, put into a 16-bit float as they are, give its value times 2^-14 or 2^-126. The
// scales make up for as much of that as they can without overflowing, and kLeftOver for the rest.
template <class T>
struct Expansion {
  static constexpr bool kHalf = kSame<T, __half>;
  static constexpr int kMantissaAt = kHalf ? 9 : 6;
  static constexpr float kBoost = kHalf ? 0x1p7f : 0x1p118f, kLeftOver = kHalf ? 0x1p7f : 0x1p8f;

  static __device__ u32 times(u32 pair, u32 other) {
    if constexpr (kHalf) {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    } else {
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    }
    return pair;
  }

  // The two codes of a byte, times a scale. Each goes to the top of a byte of its own, whose sign
  // prmt extends, so that one shift puts sign and magnitude in place.
  static __device__ u32 scaled(u32 word, u32 byte, u32 scale) {
    u32 pair;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(word << 4), "r"(word), "r"(0xc480 + 0x1111 * byte));
    return times(pair << (kMantissaAt - 4) & (0x80008000 | 0x70007 << kMantissaAt), scale);
  }

  static __device__ u32 scales(u32 two_bytes) {
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(two_bytes, __NV_E4M3);
    const Vector<__half> pair{{halves.x | u32{halves.y} << 16}};
    return times(kHalf ? pair.words[0] : pack<T>(pair[0], pair[1]), pack<T>(kBoost, kBoost));
  }

  // One of a pair, twice. Written so, the multiplications spread it at no cost.
  static __device__ u32 twice(u32 pair, int half) {
    u32 both[2];
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; mov.b32 %0, {l, l}; mov.b32 %1, {h, h}; }"
        : "=r"(both[0]), "=r"(both[1])
        : "r"(pair));
    return both[half];
  }
};

// A stage is 256 deep: 128 bytes of each row of weights, 16 of its scales, and four tiles of
// tokens.
template <class T, class P>
struct Stage {
  static constexpr int kScales = 128 * P::kRows, kTokens = 144 * P::kRows, kTile = 128 * P::kTokens;
  using Codes = Expansion<T>;

  u32 address;

  // By mma, whose operands are both in registers, so that the depth may come in any order. Of each
  // 64, a lane takes the 16 that share a scale, and wastes nothing of what it loads.
  __device__ void by_warps(float (&sums)[P::kTiles][P::kTokens / 2]) const {
    const u32 line = lane_index() / 4, part = lane_index() % 4;
    const u32 warp = warp_index(), own = 16 * P::kTiles * (warp % P::kTeamWarps) + line;
    u32 scales[2 * P::kTiles];  // of two tiles
#pragma unroll
    for (int turn = 0; turn < 4 / P::kTeams; ++turn) {
      const u32 tile = (P::kTeams > 1 ? warp / P::kTeamWarps * (4 / P::kTeams) : 0) + turn;
#pragma unroll
      for (int row = 0; row < 2 * P::kTiles && turn % 2 == 0; ++row) {
        const u32 at = address + kScales + 16 * (own + 8 * row) + 4 * tile;
        if constexpr (P::kTeams == 4) {
          scales[row] = Codes::scales(*shared_pointer<unsigned char>(at + part));
        } else {
          const uint2 both = *shared_pointer<uint2>(at);
          scales[row] = Codes::scales(__byte_perm(both.x, both.y, 0x40 + 0x11 * part));
        }
      }
      uint2 codes[2 * P::kTiles];
#pragma unroll
      for (int row = 0; row < 2 * P::kTiles; ++row) {
        const u32 at = swizzled(own, 2 * tile + part / 2) + part % 2 * 8;
        codes[row] = *shared_pointer<uint2>(address + at + row * 8 * 128);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vector<T> tokens[P::kTokens / 8];
#pragma unroll
        for (int n = 0; n < P::kTokens / 8; ++n) {
          const u32 at = kTokens + tile * kTile + n * 8 * 128 + swizzled(line, 2 * part + half);
          tokens[n] = Vector<T>::load(shared_pointer<T>(address + at));
        }
#pragma unroll
        for (int step = 0; step < 2 * P::kTiles; ++step) {
          const int m = step % P::kTiles, byte = step / P::kTiles * 2;
          u32 a[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int row = 2 * m + i % 2;
            a[i] = Codes::scaled(half ? codes[row].y : codes[row].x, byte + i / 2,
                                 Codes::twice(scales[row], turn % 2));
          }
#pragma unroll
          for (int n = 0; n < P::kTokens / 8; ++n) {
            mma<T>(reinterpret_cast<float (&)[4]>(sums[m][4 * n]), a, tokens[n].words[byte],
                   tokens[n].words[byte + 1]);
          }
        }
      }
    }
    __syncwarp();
  }

  // By wgmma, which reads the tokens in order: a lane needs one byte of each word of weights.
  __device__ void by_warpgroups(float (&sums)[P::kTokens / 2]) const {
    const u32 part = lane_index() % 4, own = 16 * warp_index() + lane_index() / 4;
    u32 scales[2][2];  // of one tile, which the lane converts for the four that share its rows
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 four = *shared_pointer<u32>(address + kScales + 16 * (own + 8 * row) + 4 * part);
      scales[row][0] = Codes::scales(four), scales[row][1] = Codes::scales(four >> 16);
    }
    // One tile is expanded while the tensor cores have the one before.
    u32 expanded[2][4][4];
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      u32(&a)[4][4] = expanded[tile % 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, row = i % 2;
        const u32 at = address + swizzled(own, 2 * tile + half) + row * 8 * 128;
        const auto codes = Vector<T>::load(shared_pointer<T>(at));
        const u32 pair = __shfl_sync(kAllLanes, scales[row][half], tile, 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          a[2 * half + j / 2][row + j % 2 * 2] =
              Codes::scaled(codes.words[j], part, Codes::twice(pair, j / 2));
        }
      }
      const auto tokens = Operand<false>::at(address + kTokens + tile * kTile);
      wgmma_begin(sums, a);
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma<T>(sums, a[k], tokens.step(k));
      wgmma_commit();
      wgmma_wait<1>();
    }
    wgmma_wait<0>(sums);
  }
};

template <class T, class P>
__global__ void __launch_bounds__(P::kThreads, P::kResident)
    gemm_nvfp4(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weight,
               const __grid_constant__ CUtensorMap scales, const float* global_scale, const T* bias,
               T* y, int rows, int width, int blocks, int splits) {
  using Layout = Stage<T, P>;
  if (threadIdx.x == P::kConsumers) {
    prefetch_map(weight);
    prefetch_map(scales);
    prefetch_map(x);
  }
  const auto load = [&](u32 stage, Barrier done, int block, int token, int column) {
    load_tile(stage, done, weight, 128 * block, column);
    load_tile(stage + Layout::kScales, done, scales, 16 * block, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_tile(stage + Layout::kTokens + i * Layout::kTile, done, x, 256 * block + 64 * i, token);
    }
  };
  const auto multiply = [&](float (&sums)[P::kTiles][P::kTokens / 2], u32 stage) {
    if constexpr (P::kTiles > 1 || P::kTeams > 1 || P::kTokens == 8) {
      Layout{stage}.by_warps(sums);
    } else {
      Layout{stage}.by_warpgroups(sums[0]);
    }
  };
  const auto factor = [&] { return Expansion<T>::kLeftOver * (global_scale ? *global_scale : 1); };
  skinny<P>(y, bias, rows, width, blocks, splits, load, multiply, factor);
}
