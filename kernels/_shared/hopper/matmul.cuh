// left * right^T by persistent blocks. One warp feeds a ring with TMA, and one or two warpgroups
// each multiply 64 rows of the tile. The blocks of a cluster share the loads of the right operand.
#pragma once

#include "epilogue.cuh"
#include "schedules.cuh"

namespace kernship {

// matmul.py mirrors the sizes. With `Gated`, half of a tile's columns are gates and half values.
template <int Groups, int Columns, int Stages, int Slabs, int Cluster, bool Gated>
struct Tiling {
  static constexpr int kGroups = Groups, kRows = 64 * Groups, kColumns = Columns;
  static constexpr int kStages = Stages, kSlabs = Slabs, kCluster = Cluster;
  static constexpr bool kGated = Gated;
  static constexpr int kResults = Gated ? Columns / 2 : Columns;
  static constexpr int kThreads = 128 * (Groups + 1);
  static constexpr int kStageBytes = 128 * (kRows + Columns);
  static constexpr int kStaging = Stages * kStageBytes;
  static constexpr int kBarriers = kStaging + 4 * Groups * Slabs * kSlabBytes;
  static constexpr int kMore = kBarriers + Ring<Stages>::kBytes;  // for the kernel's own use
  // Three warpgroups start with 168 registers each, too few for the widest tile.
  static constexpr bool kTradesRegisters = Groups == 2 && Columns > 128;
  static_assert(Cluster <= 2 && kResults % 64 == 0);

  static __device__ u32 across(int width) { return (width - 1) / kResults + 1; }
};

// A consumer's end of the ring. A stage holds 128 bytes of depth.
template <class P>
struct Feed {
  Ring<P::kStages> ring;
  u32 stages;
  u32 own_rows;

  __device__ Operand<false> left() const {
    return Operand<false>::at(stages + ring.stage * P::kStageBytes + 128 * own_rows);
  }

  __device__ Operand<false> right(int column = 0) const {
    return Operand<false>::at(stages + ring.stage * P::kStageBytes + 128 * (P::kRows + column));
  }

  // Every block that writes into the stage has to hear.
  static __device__ void release(Barrier empty) {
    if constexpr (P::kCluster == 1) {
      if (lane_index() == 0) empty.arrive();
    } else {
      if (lane_index() < P::kCluster) empty.arrive_in(lane_index());
    }
  }

  __device__ void skip(int blocks) {
    for (; blocks > 0; --blocks, ring.advance()) {
      ring.wait_full();
      __syncwarp();  // or a lane could miss the phase
      release(ring.empty());
    }
  }
};

// The product of 16-bit floats, plus a bias that may be null.
template <class T, class P>
struct PlainProduct {
  using Element = T;
  static constexpr bool kAssisted = false;
  const T* bias;

  __device__ void operator()(float (&sums)[P::kColumns / 2], Feed<P>& feed, int blocks, int,
                             int column, int width) const {
    if (bias) {
#pragma unroll
      for (int i = 0; i < P::kColumns / 2; ++i) {
        const int within = i / 4 * 8 + i % 2;
        const int at = min(column + within % P::kResults + 2 * (lane_index() % 4), width - 1);
        sums[i] = i & 2 ? sums[i - 2] : static_cast<float>(bias[at + within / P::kResults * width]);
      }
    }
    Barrier previous{};
    int block = 0;
    do {  // ptxas would serialise the products of a loop that might not run at all
      feed.ring.wait_full();
      wgmma_begin(sums);
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma<T>(sums, feed.left().step(k), feed.right().step(k));
      wgmma_commit();
      wgmma_wait<1>();
      if (block > 0) feed.release(previous);
      previous = feed.ring.empty();
      feed.ring.advance();
    } while (++block < blocks);
    wgmma_wait<0>(sums);
    feed.release(previous);
  }
};

// Where the left operand comes from and where the result goes: here, two matrices. Another route
// derives from it, and hides what differs.
template <class P, class T>
struct Matrices {
  static constexpr bool kFollows = true;  // whether it is launched with `pdl`

  const CUtensorMap& left;  // with a box of P::kRows
  Result<T> result;
  int rows;

  // By one thread, before the others start.
  __device__ void prepare() const { prefetch_map(left); }

  // By the three warps that have nothing else to do.
  __device__ void assist(int) const {}

  // By the loading warp. One of its lanes then calls the result for each stage, in order: that
  // loads the left operand, and gives the depth and group of the right one.
  template <int Depth>
  __device__ auto loader(const Tile& tile) const {
    return [this, tile, depth = 0](u32 to, Barrier done) mutable {
      load_tile(to, done, left, depth, tile.row);
      depth += Depth;
      return make_int2(depth - Depth, tile.group);
    };
  }

  // By each warp that multiplies, counted from 0.
  __device__ void store(Staging<P::kSlabs>& staging, const Tile& tile, int warp,
                        const float (&sums)[P::kColumns / 2]) const {
    staging.template store<P::kResults>(result, tile.row + 16 * warp, tile.end, tile.end == rows,
                                        tile.column * P::kResults, [&](int i) {
                                          if constexpr (P::kGated) {
                                            return times_sigmoid(sums[i], sums[i]) *
                                                   sums[i + P::kColumns / 4];
                                          } else {
                                            return sums[i];
                                          }
                                        });
  }
};

template <class P, class Element, class Route, class Schedule>
__device__ void produce(const Route& route, const CUtensorMap& right, Ring<P::kStages> ring,
                        u32 stages, int blocks, Schedule schedule) {
  constexpr int kHalf = P::kColumns / 2;
  const int second_half = P::kGated ? route.result.width : kHalf;
  for (Tile tile; schedule.next(tile);) {
    if (tile.group < 0) continue;
    const int column = tile.column * P::kResults;
    auto load_left = route.template loader<128 / sizeof(Element)>(tile);
    if (elected()) {
      for (int block = 0; block < blocks; ++block, ring.advance()) {
        const u32 stage = stages + ring.stage * P::kStageBytes, halves = stage + 128 * P::kRows;
        ring.wait_empty();
        ring.full().arrive_expecting(P::kStageBytes);
        const auto [k, group] = load_left(stage, ring.full());
        if constexpr (P::kCluster == 1) {
          load_tile(halves, ring.full(), right, k, column, group);
          load_tile(halves + 128 * kHalf, ring.full(), right, k, column + second_half, group);
        } else {
          const int half = blockIdx.x % 2;
          multicast_tile<2>(halves + half * 128 * kHalf, ring.full(), right, k,
                            column + half * second_half, group);
        }
      }
    }
    __syncwarp();
  }
  // The block has to outlive its neighbour's last arrivals.
  if (P::kCluster > 1 && elected()) {
    for (int i = 0; i < P::kStages; ++i, ring.advance()) ring.wait_empty();
  }
}

// `right` is [groups, columns, depth] with a box of half the tile's columns, and a tile takes
// `blocks` stages. `product(sums, feed, blocks, row, column, width)` sums a warp's part.
template <class P, class Route, class Schedule, class Product>
__device__ void matmul(const Route& route, const CUtensorMap& right, int blocks, Schedule schedule,
                       Product product) {
  using Element = typename Product::Element;
  const u32 stages = shared_address(dynamic_shared);
  const Ring<P::kStages> ring{stages + P::kBarriers};
  const int warp = warp_index(), width = route.result.width;
  if (threadIdx.x == 0) {
    prefetch_map(right);
    route.prepare();
    ring.init(1 + Product::kAssisted, 4 * P::kGroups * P::kCluster);
  }
  publish_barriers<(P::kCluster > 1)>();
  if constexpr (Route::kFollows) follow_previous_launch();

  if (warp < 4) {
    if constexpr (P::kTradesRegisters) lower_registers<40>();
    if (warp == 0) {
      produce<P, Element>(route, right, ring, stages, blocks, schedule);
    } else {
      route.assist(warp - 1);
      if constexpr (Product::kAssisted) {
        if (warp == 1) product.assist(ring, blocks, width, schedule);
      }
    }
  } else {
    if constexpr (P::kTradesRegisters) raise_registers<232>();
    const int own = warp - 4, own_rows = own / 4 * 64;
    Feed<P> feed{ring, stages, static_cast<u32>(own_rows)};
    Staging<P::kSlabs> staging{stages + P::kStaging + own * P::kSlabs * kSlabBytes};
    for (Tile tile; schedule.next(tile);) {
      float sums[P::kColumns / 2] = {};
      if (tile.group >= 0) {
        if (tile.row + own_rows < tile.end) {
          product(sums, feed, blocks, tile.row + 16 * own, tile.column * P::kResults, width);
        } else {
          feed.skip(blocks);
        }
      }
      route.store(staging, tile, own, sums);
    }
    staging.finish();
  }
}

}  // namespace kernship
