// Attention of one token per sequence to a paged cache.
//
// Each warp works alone, with a ring of its own: up to 16 queries, as the rows of the products,
// against one head of the cache. A team is the warps of all heads. They pass through the same pages
// at about the same time, so that DRAM sees whole pages even though a head is a sliver of each.
#include "_paged_softmax.cuh"
#include "hopper/mma.cuh"

using namespace kernship;

constexpr int kTile = 16;
constexpr int kQueries = 16;

// It arrives as [Size / 64][kTile][64].
inline void load_head(u32 to, Barrier done, const CUtensorMap& map, int row, int head, int page) {
  load_tile(to, done, map, 0, row, 0, head, page);
}

// Of a row's 16 columns from 16 * step on, the first or the second half.
inline u32 place_in_tile(int row, int step, int half) {
  return step / 4 * kTile * 128 + swizzled(row, step % 4 * 2 + half);
}

template <class T, int Size, int PageSize, int Warps, int Stages>
__global__ __launch_bounds__(32 * Warps, 1) void paged_decode(
    const __grid_constant__ CUtensorMap keys, const __grid_constant__ CUtensorMap values,
    const T* q, i64 q_stride, i64 q_head_stride, int kv_heads, int group, T* out, float* parts,
    float2* scales, int2* spans, float scale, const int* page_ids, const int* lengths,
    i64 table_stride, int batch, int capacity, int pages, int teams, int least) {
  constexpr int kSteps = Size / 16;
  constexpr u32 kTileBytes = kTile * Size * sizeof(T), kStageBytes = 2 * kTileBytes;
  static_assert(Stages <= 32);
  const int warp = warp_index(), lane = lane_index();
  const u32 base = shared_address(dynamic_shared), tiles = base + warp * Stages * kStageBytes;
  Ring<Stages> ring{base + Warps * Stages * kStageBytes + warp * Ring<Stages>::kBytes};
  if (elected()) {
    ring.init(1, 1);
    prefetch_map(keys), prefetch_map(values);
  }
  publish_barriers();

  const u32 bundles = (group + kQueries - 1) / kQueries, worker = blockIdx.x * Warps + warp;
  const int team = worker / (kv_heads * bundles), member = worker % (kv_heads * bundles);
  const int kv_head = member / bundles, skipped = member % bundles * kQueries;
  const int heads = kv_heads * group, first_head = kv_head * group + skipped;
  const int queries = min(group - skipped, kQueries);
  const int row = lane / 4, column = 2 * (lane % 4);
  scale *= kLog2E;

  follow_previous_launch();
  Walk<PageSize, kTile> walk({page_ids, lengths, table_stride, batch, capacity, pages}, team, teams,
                             least);
  auto ahead = walk;
  u32 bad_stages = 0;
  const auto fetch = [&](u32 stage, int page) {
    const bool known = walk.table.holds(page);
    bad_stages |= u32{!known} << stage;
    if (elected()) {
      const Barrier full = Ring<Stages>{ring.barriers, stage}.full();
      const u32 to = tiles + stage * kStageBytes;
      const int from = row_in_page<kTile>(ahead, 0);
      full.arrive_expecting(kStageBytes);
      load_head(to, full, keys, from, kv_head, known ? page : 0);
      load_head(to + kTileBytes, full, values, from, kv_head, known ? page : 0);
    }
    if (!ahead.advance()) ahead.next_segment();
  };
#pragma unroll 1
  for (int stage = 0; stage < Stages && ahead.left > 0; ++stage) fetch(stage, ahead.page_at(0));

  for (; walk.left > 0; walk.next_segment()) {
    u32 query[kSteps][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T* from = q + walk.sequence * q_stride + (first_head + row + 8 * i) * q_head_stride;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        query[j / 2][j % 2 * 2 + i] =
            row + 8 * i < queries ? *reinterpret_cast<const u32*>(from + 8 * j + column) : 0;
      }
    }
    float mixed[2 * kSteps][4] = {}, top[2] = {kLowestTop, kLowestTop}, sum[2] = {};
    const bool opens = walk.token == 0;
    bool bad = walk.bad_length();

    do {
      const int next_page = ahead.left > 0 ? ahead.page_at(0) : 0;
      const u32 tile = tiles + ring.stage * kStageBytes;
      ring.wait_full();
      float scores[2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        u32 key[4];
        load_matrices(key, tile + place_in_tile(lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
        mma<T>(scores[0], query[step], key[0], key[1]);
        mma<T>(scores[1], query[step], key[2], key[3]);
      }

      const int masked = masked_rows<kTile>(walk, 0);
      float best[2] = {top[0], top[1]};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[i / 4][i % 4];
        score = i / 4 * 8 + column + i % 2 < masked ? -kInfinity : score * scale;
        best[i / 2 % 2] = fmaxf(best[i / 2 % 2], score);
      }
      if (__any_sync(kAllLanes, best[0] - top[0] > kHeadroom || best[1] - top[1] > kHeadroom)) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float higher = warp_reduce<4>(best[i], Max{}), factor = fast_exp2(top[i] - higher);
          top[i] = higher, sum[i] *= factor;
#pragma unroll
          for (auto& four : mixed) four[2 * i] *= factor, four[2 * i + 1] *= factor;
        }
      }
      u32 weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = fast_exp2(scores[i / 2][i % 2 * 2] - top[i % 2]);
        const float high = fast_exp2(scores[i / 2][i % 2 * 2 + 1] - top[i % 2]);
        sum[i % 2] += low + high;
        weights[i] = pack<T>(low, high);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        u32 value[4];
        load_matrices<true>(value, tile + kTileBytes + place_in_tile(lane % 16, step, lane / 16));
        mma<T>(mixed[2 * step], weights, value[0], value[1]);
        mma<T>(mixed[2 * step + 1], weights, value[2], value[3]);
      }

      bad |= bad_stages >> ring.stage & 1;
      bad_stages &= ~(1u << ring.stage);
      if (ahead.left > 0) {
        fence_for_async();  // TMA must not overtake the reads above.
        __syncwarp();
        fetch(ring.stage, next_page);
      }
      ring.advance();
    } while (walk.advance());

    const int later = walk.later_teams();
    if (opens && member == 0 && lane == 0) spans[walk.sequence] = {team, later};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float divisor = divisor_of(warp_reduce<4>(sum[i], Sum{}), bad, walk.length == 0);
      const int head = first_head + row + 8 * i;
      if (row + 8 * i >= queries) continue;
      if (opens && later == 0) {
        const float inverse = __fdividef(1, divisor);
        T* const to = out + (i64{walk.sequence} * heads + head) * Size + column;
#pragma unroll
        for (int j = 0; j < 2 * kSteps; ++j) {
          *reinterpret_cast<u32*>(to + 8 * j) =
              pack<T>(mixed[j][2 * i] * inverse, mixed[j][2 * i + 1] * inverse);
        }
      } else {
        const i64 at = i64{slot_of(team, opens)} * heads + head;
        if (column == 0) scales[at] = {top[i], divisor};
#pragma unroll
        for (int j = 0; j < 2 * kSteps; ++j) {
          *reinterpret_cast<float2*>(parts + at * Size + 8 * j + column) = {mixed[j][2 * i],
                                                                            mixed[j][2 * i + 1]};
        }
      }
    }
  }
}
