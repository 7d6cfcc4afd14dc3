// Forward attention. Three warps of the first warpgroup load keys, values and queries. Each other
// warpgroup owns 64 rows of a tile, and they take turns at the tensor cores.
//
// In a turn, a warpgroup starts the scores of one step and the weighted values of the step before,
// and then works on the softmax. That goes on across tiles, so the tensor cores never drain. Keys
// are taken from last to first, which puts the steps that need a mask first.
#include "_attention_schedule.cuh"
#include "_attention_softmax.cuh"
#include "hopper/tma.cuh"

using namespace kernship;

// Where the results go.
template <class T>
struct Results {
  T* out;
  bool heads_first = false;  // whether `out` is [batch, heads, tokens, size]
  int* failed = nullptr;     // if given, it is set to 1 by any result that is not finite
};

template <class T, int Size, bool Causal, bool Ragged, int Groups, int Columns, int QueryStages,
          int KeyStages, int ValueStages, int Slack, int Lead>
struct Attention {
  static constexpr int kRows = 64 * Groups;
  static constexpr int kWarps = 4 * Groups;
  static constexpr int kPanels = Size / 64;  // of 128-byte rows
  static constexpr int kQueryPanel = 64 * 128;
  static constexpr int kKeyPanel = Columns * 128;
  static constexpr int kQueryBytes = kPanels * kQueryPanel;
  static constexpr int kKeyBytes = kPanels * kKeyPanel;
  static constexpr int kStagingBytes = 16 * 128;
  static constexpr int kTileStages = 4;

  // Places in shared memory. `_shared_bytes` in attention.py must agree.
  static constexpr int kKeys = Groups * QueryStages * kQueryBytes;
  static constexpr int kValues = kKeys + KeyStages * kKeyBytes;
  static constexpr int kStaging = kValues + ValueStages * kKeyBytes;
  static constexpr int kTiles = kStaging + kWarps * kStagingBytes;
  static constexpr int kTileRing = kTiles + kTileStages * sizeof(Tile);
  static constexpr int kKeyRing = kTileRing + Ring<kTileStages>::kBytes;
  static constexpr int kValueRing = kKeyRing + Ring<KeyStages>::kBytes;
  static constexpr int kQueryRings = kValueRing + Ring<ValueStages>::kBytes;
  static constexpr int kLanded = kQueryRings + Groups * Ring<QueryStages>::kBytes;
  static_assert(kLanded + 8 <= kTiles + 1024);
  static_assert(Size % 64 == 0 && Columns % 16 == 0 && (Groups == 2 || Groups == 3));
  static_assert(0 <= Lead && Lead <= Columns / 16);

  const u32 base = shared_address(dynamic_shared);
  Ring<kTileStages> tile_ring{base + kTileRing};
  Ring<KeyStages> key_ring{base + kKeyRing};
  Ring<ValueStages> value_ring{base + kValueRing};

  __device__ Ring<QueryStages> query_ring_of(int group) const {
    return {base + kQueryRings + group * Ring<QueryStages>::kBytes};
  }

  __device__ u32 queries_at(int group, u32 stage) const {
    return base + (group * QueryStages + stage) * kQueryBytes;
  }

  __device__ u32 keys_at() const { return base + kKeys + key_ring.stage * kKeyBytes; }
  __device__ u32 values_at() const { return base + kValues + value_ring.stage * kKeyBytes; }

  __device__ Tile& tile_at(u32 stage) const {
    return reinterpret_cast<Tile*>(dynamic_shared + kTiles)[stage];
  }

  __device__ void init() const {
    tile_ring.init(1, kWarps + 2);
    key_ring.init(1, kWarps);
    value_ring.init(1, kWarps);
    for (int group = 0; group < Groups; ++group) query_ring_of(group).init(1, 4);
    Barrier{base + kLanded}.init(1);
  }

  template <int Stages>
  static __device__ void release(Ring<Stages>& ring) {
    if (elected()) ring.empty().arrive();
    ring.advance();
  }

  __device__ Tile take_tile() {
    tile_ring.wait_full();
    const Tile tile = tile_at(tile_ring.stage);
    __syncwarp();
    release(tile_ring);
    return tile;
  }

  template <int PanelBytes>
  static __device__ void load(u32 to, Barrier done, const CUtensorMap& map, int head, int token,
                              int batch) {
    if (elected()) {
      done.arrive_expecting(kPanels * PanelBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        load_tile(to + panel * PanelBytes, done, map, 64 * panel, head, token, batch);
      }
    }
  }

  // The next ticket is drawn only when the last keys are on their way: a block that drew earlier
  // would hold work that an idle one could do.
  __device__ void schedule_and_load_keys(const CUtensorMap& map, const Sizes& sizes,
                                         const Run* runs, u32* drawn) {
    Schedule<kRows, Columns, Causal, Ragged> schedule{sizes, runs};
    for (u32 ticket = blockIdx.x;;) {
      const Tile tile = schedule[ticket];
      tile_ring.wait_empty();
      __syncwarp();
      if (elected()) {
        tile_at(tile_ring.stage) = tile;
        tile_ring.full().arrive();
      }
      tile_ring.advance();
      if (tile.steps == 0) return;
      const int head = u32(tile.head) / sizes.sharing;
#pragma unroll 1
      for (int step = tile.steps - 1; step >= 0; --step) {
        key_ring.wait_empty();
        load<kKeyPanel>(keys_at(), key_ring.full(), map, head, tile.key + step * Columns,
                        tile.batch);
        key_ring.advance();
      }
      if constexpr (Causal || Ragged) {
        if (lane_index() == 0) ticket = atomicAdd(drawn, 1);
        ticket = __shfl_sync(kAllLanes, ticket, 0);
      }
      ticket += gridDim.x;
    }
  }

  __device__ void load_values(const CUtensorMap& map, int sharing) {
    const Barrier landed{base + kLanded};
    u32 parity = 0;
    for (Tile tile = take_tile(); tile.steps != 0; tile = take_tile()) {
      const int head = u32(tile.head) / sharing;
#pragma unroll 1
      for (int step = tile.steps - 1; step >= 0; --step) {
        const int own = tile.keys - step * Columns;
        const bool shared = Ragged && own < Columns;
        value_ring.wait_empty();
        load<kKeyPanel>(values_at(), shared ? landed : value_ring.full(), map, head,
                        tile.key + step * Columns, tile.batch);
        // A weight of zero would not cancel a NaN among another sequence's values.
        if (shared) {
          landed.wait(parity);
          parity ^= 1;
          clear_values_from(own);
          if (elected()) value_ring.full().arrive();
        }
        value_ring.advance();
      }
    }
  }

  // The swizzle stays within a row.
  __device__ void clear_values_from(int row) const {
#pragma unroll 1
    for (int at = 128 * row + 16 * lane_index(); at < kKeyPanel; at += 16 * 32) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        *shared_pointer<uint4>(values_at() + panel * kKeyPanel + at) = {};
      }
    }
    fence_for_async();
    __syncwarp();
  }

  __device__ void load_queries(const CUtensorMap& map) {
    Ring<QueryStages> place{};
    for (Tile tile = take_tile(); tile.steps != 0; tile = take_tile()) {
      // With one stage, the load itself has only the length of a softmax to arrive in.
      if (QueryStages == 1 && elected()) {
#pragma unroll 1
        for (int i = 0; i < Groups * kPanels; ++i) {
          asm volatile(
              "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
              "r"(i % kPanels * 64), "r"(tile.head), "r"(tile.query + i / kPanels * 64),
              "r"(tile.batch));
        }
      }
#pragma unroll 1
      for (int group = 0; group < Groups; ++group) {
        place.barriers = query_ring_of(group).barriers;
        place.wait_empty();
        load<kQueryPanel>(queries_at(group, place.stage), place.full(), map, tile.head,
                          tile.query + 64 * group, tile.batch);
      }
      place.advance();
    }
  }

  // `warp` counts from the first that computes.
  __device__ void compute(int warp, const Results<T>& results, const Sizes& sizes, float scale) {
    const int group = warp / 4;
    Ring<QueryStages> query_ring = query_ring_of(group);
    float scores[Columns / 2], sums[Size / 2] = {};
    u32 weights[Columns / 16][4];
    Softmax<Slack> softmax;
    bool begun = false;  // whether `sums` holds anything of the tile that `weights` is of
    int steps;           // left in this tile
    int seen;            // by the warp's first row, counted from this step's first key

    const auto take_turn = [&] { named_sync(1 + group, 256); };
    const auto pass_turn = [&] { named_arrive(group == Groups - 1 ? 1 : 2 + group, 256); };
    const auto open = [&](const Ring<kTileStages>& place) {
      place.wait_full();
      const Tile& tile = tile_at(place.stage);
      steps = __shfl_sync(kAllLanes, tile.steps, 0);
      seen = __shfl_sync(kAllLanes, tile.reach, 0) - (steps - 1) * Columns;
      if constexpr (Causal) seen -= kRows - 1 - 16 * warp;
      return steps != 0;
    };
    const auto start_scores = [&] {
      auto queries = Operand<false>::at(queries_at(group, query_ring.stage));
      auto keys = Operand<false>::at(keys_at());
      // Keeps their arithmetic out of the turn, where the tensor cores would wait for it.
      asm volatile("" : "+l"(queries.descriptor), "+l"(keys.descriptor));
      key_ring.wait_full();
      take_turn();
      wgmma_begin(scores);
#pragma unroll
      for (int i = 0; i < Size / 16; ++i) {
        wgmma<T>(scores, queries.step(i / 4 * kQueryPanel / 32 + i % 4),
                 keys.step(i / 4 * kKeyPanel / 32 + i % 4), i > 0);
      }
      wgmma_commit();
    };
    const auto start_sums = [&](bool passing) {
      const auto values = Operand<true>::at(values_at(), kKeyPanel);
      value_ring.wait_full();
      wgmma_begin(sums, weights);
#pragma unroll
      for (int i = 0; i < Columns / 16; ++i) {
        if (passing && i == Columns / 16 - Lead) pass_turn();
        wgmma<T>(sums, weights[i], values.step(i), begun || i > 0);
      }
      wgmma_commit();
      if (passing && Lead == 0) pass_turn();
    };
    const auto accept_scores = [&] {
      release(key_ring);
      if (--steps == 0) release(query_ring);
      if (seen < Columns) {
        const int end = seen + (Causal ? lane_index() / 4 : 0) - lane_index() % 4 * 2;
        mask(scores, {end, Causal ? end + 8 : end});
      }
      seen += Columns;
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        weights[i / 4][i % 4] = pack<T>(scores[2 * i], scores[2 * i + 1]);
      }
    };

    if (!open(tile_ring)) return;
    if (group == Groups - 1) pass_turn();
    query_ring.wait_full();
    start_scores();
    pass_turn();
    wgmma_wait<0>(scores);
    accept_scores();
    softmax.weigh(scores, scale);
    round_weights();
    float totals[2];  // of the tile before
    while (true) {
      const bool fresh = steps == 0;
      if (fresh) {
        totals[0] = softmax.totals[0], totals[1] = softmax.totals[1];
        softmax = {};
        Ring<kTileStages> next = tile_ring;
        next.advance();
        if (!open(next)) break;
        query_ring.wait_full();
      }
      start_scores();
      start_sums(true);
      wgmma_wait<1>(scores);
      accept_scores();
      const bool moved = softmax.weigh(scores, scale);
      pin(scores);
      // Every wait is behind a branch: ptxas would lift one that is not above the exponentials.
      if (fresh) {
        wgmma_wait<0>(sums, weights);
        release(value_ring);
        store(sums, totals, warp, results, sizes);
      } else {
        if (moved) {
          wgmma_wait<0>(sums, weights);
          softmax.rescale(sums);
        }
        wgmma_wait<0>(sums, weights);
        release(value_ring);
      }
      begun = !fresh;
      round_weights();
    }
    take_turn();
    start_sums(false);
    if (group != Groups - 1) pass_turn();
    wgmma_wait<0>(sums, weights);
    store(sums, totals, warp, results, sizes);
  }

  // Adds one to the exponent of each number. Only a NaN or an infinity carries into its sign bit.
  static __device__ u32 exponent_carries(uint4 chunk) {
    const u32 exponents = pack<T>(kInfinity, kInfinity);
    const u32 ones = 0x80008000 - exponents;
    const auto next = [&](u32 pair) { return (pair & exponents) + ones; };
    return next(chunk.x) | next(chunk.y) | next(chunk.z) | next(chunk.w);
  }

  // A warp turns its 16 rows into whole cache lines in a buffer of its own, so it waits for no
  // other. TMA could not stop at the first query of a packed sequence.
  __device__ void store(const float (&sums)[Size / 2], const float (&totals)[2], int warp,
                        const Results<T>& results, const Sizes& sizes) {
    const auto [out, heads_first, failed] = results;
    const Tile tile = tile_at(tile_ring.stage);
    u32 carries = 0;
    const u32 lane = lane_index();
    const u32 staging = kStaging + warp * kStagingBytes;
    const u32 written = base + staging + swizzled(lane % 16, lane / 16);
    const u32 read = staging + swizzled(lane / 8, lane % 8);
    const int top = 16 * warp + lane / 8;
    const int blind = Causal ? kRows - tile.reach : tile.reach == 0 ? kRows : 0;  // leading rows
    // With the heads first, each head of a batch item is laid out as an item that has one head.
    const i64 item = heads_first ? i64{tile.batch} * sizes.heads + tile.head : tile.batch;
    const i64 head = heads_first ? 0 : tile.head;
    const i64 pitch = i64{heads_first ? 1 : sizes.heads} * (Size / 8);
    uint4* const to = reinterpret_cast<uint4*>(out) + head * (Size / 8) + lane % 8 +
                      (item * sizes.queries + (tile.query + top)) * pitch;
    const float inverses[2] = {inverse_of_total(totals[0]), inverse_of_total(totals[1])};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = 32 * panel + 8 * part + 2 * i;
          words[i] = pack<T>(sums[at] * inverses[i % 2], sums[at + 1] * inverses[i % 2]);
        }
        store_matrices(written ^ 32 * part, words);
      }
      __syncwarp();
      uint4 chunks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        chunks[i] = *reinterpret_cast<uint4*>(dynamic_shared + (read ^ i % 2 * 64) + 512 * i);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (top + 4 * i >= max(tile.outside, blind)) {
          to[4 * i * pitch + 8 * panel] = chunks[i];
          carries |= exponent_carries(chunks[i]);
        }
      }
    }
    if (failed != nullptr && (carries & 0x80008000) != 0) *failed = 1;
#pragma unroll 1
    for (int row = 0; row < 16 && 16 * warp + row < blind; row += 4) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (tile.outside <= top + row && top + row < blind) to[row * pitch + 8 * panel] = {};
      }
    }
    __syncwarp();
    release(tile_ring);
  }
};

template <class T, int Size, bool Causal, bool Ragged, int Groups, int... Tuning>
__device__ __forceinline__ void attend(const CUtensorMap& q, const CUtensorMap& k,
                                       const CUtensorMap& v, const Results<T>& results,
                                       const int4* runs, int* drawn, float scale,
                                       const Sizes& sizes) {
  Attention<T, Size, Causal, Ragged, Groups, Tuning...> block;
  const int warp = warp_index();
  if (warp == 0 && elected()) block.init();
  if (warp == 1 && elected()) prefetch_map(q), prefetch_map(k), prefetch_map(v);
  publish_barriers();
  follow_previous_launch();
  if (warp < 4) {
    lower_registers<Groups == 2 ? 24 : 32>();
    if (warp == 0) {
      block.schedule_and_load_keys(k, sizes, reinterpret_cast<const Run*>(runs),
                                   reinterpret_cast<u32*>(drawn));
    } else if (warp == 1) {
      block.load_values(v, sizes.sharing);
    } else if (warp == 2) {
      block.load_queries(q);
    }
  } else {
    raise_registers<Groups == 2 ? 240 : 160>();
    block.compute(warp - 4, results, sizes, scale);
  }
}

// `scale` includes log2(e). `drawn` starts at zero, and only causal and ragged launches need it.
template <class T, int Size, bool Causal, bool Ragged, int Groups, int... Tuning>
__global__ void __launch_bounds__(128 * (Groups + 1), 1)
    attention(const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
              const __grid_constant__ CUtensorMap v, T* out, const int4* runs, int* drawn,
              float scale, int batch, int queries, int keys, int heads, int sharing,
              int cached_keys) {
  const Sizes sizes{batch, queries, keys, heads, sharing, cached_keys};
  attend<T, Size, Causal, Ragged, Groups, Tuning...>(q, k, v, {out}, runs, drawn, scale, sizes);
}

// As `attention`, for dense sequences. `status` holds two zeros. The first serves as `drawn`, and
// the second is set to 1 if any result is not finite.
template <class T, int Size, bool Causal, bool HeadsFirst, int Groups, int... Tuning>
__global__ void __launch_bounds__(128 * (Groups + 1), 1)
    checked_attention(const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
                      const __grid_constant__ CUtensorMap v, T* out, int* status, float scale,
                      int batch, int queries, int keys, int heads, int sharing, int cached_keys) {
  const Sizes sizes{batch, queries, keys, heads, sharing, cached_keys};
  attend<T, Size, Causal, false, Groups, Tuning...>(q, k, v, {out, HeadsFirst, status + 1}, nullptr,
                                                    status, scale, sizes);
}

template <int Rows>
__global__ void __launch_bounds__(32)
    attention_runs(const int* query_offsets, const int* key_offsets, int4* runs, int* drawn,
                   int count, int queries, int keys) {
  follow_previous_launch();
  if (threadIdx.x == 0) *drawn = 0;
  list_runs<Rows>(query_offsets, key_offsets, reinterpret_cast<Run*>(runs), count, queries, keys);
}
