// cp.async, and the bulk copies of TMA.
#include <algorithm>
#include <cstring>

#include "addresses.hpp"
#include "emulation/tensor_map.hpp"
#include "numbers.hpp"

namespace simulator {
namespace {

using TensorMap = kernship::core::EmulatedTensorMap;

void land_copies(Warp& w, int lane, const std::function<bool(const AsyncCopy&)>& is_due) {
  std::erase_if(w.threads[lane].copies, [&](const AsyncCopy& copy) {
    if (!is_due(copy)) return false;
    w.block->shared.end_write(copy.offset, copy.bytes);
    return true;
  });
}

Handler copy_async(Decoder& d) {
  d.require({"ca", "cg"});
  d.require({"shared", "shared::cta"});
  d.require({"global"});
  d.choose({"L2::64B", "L2::128B", "L2::256B"});
  const size_t policy = d.take("L2::cache_hint") ? 1 : 0;
  const bool ignores = d.take("ignore_src");  // ptx.py adds this where the operand is a predicate
  const Address to(Space::Shared, d.input(1)), from(Space::Global, d.input(1));
  const Reg size = d.source(), given = d.remaining() > policy ? d.source() : size;
  if (policy != 0) d.source();
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      const uint32_t bytes = w.word(size, lane), offset = shared_place(w, to, bytes).offset;
      const uint32_t valid = ignores ? (~w.word(given, lane) & 1) * bytes : w.word(given, lane);
      if (valid > bytes) fail("it reads ", valid, " bytes for a copy of ", bytes);
      w.block->shared.begin_write(offset, bytes, w.at->line, true);
      std::memset(w.block->shared.data(offset), 0, bytes);
      if (valid > 0) {
        check_aligned(from.of(w), bytes, "global");
        std::memcpy(w.block->shared.data(offset), global_memory(w.machine(), from.of(w), valid),
                    valid);
      }
      Thread& thread = w.threads[lane];
      thread.copies.push_back({offset, bytes, thread.copy_serial++, thread.copy_group});
    });
    return Step::Next;
  };
}

Handler wait_for_copies(Decoder& d, bool all) {
  const Reg allowed = all ? kSink : d.source();
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      const uint64_t groups = w.threads[lane].copy_group += all ? 1 : 0;
      const uint32_t kept = all ? 0 : w.word(allowed, lane);
      land_copies(w, lane, [&](const AsyncCopy& copy) { return copy.group + kept < groups; });
    });
    return Step::Next;
  };
}

Handler arrive_after_copies(Decoder& d) {
  d.require({"arrive"});
  d.require({"b64"});
  const bool counts = !d.take("noinc");
  const Space space = take_space(d);
  const Address address(space, d.input(1));
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      const Place place = shared_place(w, address, 8);
      mbarrier_at(*place.block, place.offset).pending += counts ? 1 : 0;
      w.cluster().later(w.origin(), [&w, lane, place, issued = w.threads[lane].copy_serial] {
        land_copies(w, lane, [&](const AsyncCopy& copy) { return copy.serial < issued; });
        arrive(*place.block, place.offset, 1);
      });
    });
    return Step::Next;
  };
}

// One chunk of a bulk copy. Only its first `valid` bytes are inside the tensor.
struct Piece {
  uint32_t offset, valid;
  uint8_t* memory;
};

struct Transfer {
  std::vector<Piece> pieces;
  Type element;
  uint64_t fill = 0;
};

Type element_of(const TensorMap& map) {
  // By CUtensorMapDataType.
  constexpr std::array<Type, 11> kTypes = {{{Kind::Unsigned, 8},
                                            {Kind::Unsigned, 16},
                                            {Kind::Unsigned, 32},
                                            {Kind::Signed, 32},
                                            {Kind::Unsigned, 64},
                                            {Kind::Signed, 64},
                                            {Kind::F16, 16},
                                            {Kind::F32, 32},
                                            {Kind::F64, 64},
                                            {Kind::Bf16, 16},
                                            {Kind::F32, 32}}};
  if (map.modes[0] >= kTypes.size()) fail("the tensor map's dtype is not modelled");
  return kTypes[map.modes[0]];
}

TensorMap read_map(Warp& w, const Operand& tensor) {
  TensorMap map;
  std::memcpy(&map, resolve(w, Address(Space::Generic, tensor), 128, false), sizeof map);
  if (map.rank != tensor.regs.size() - 1) {
    fail("it gives ", tensor.regs.size() - 1, " coordinates to a tensor map of rank ", map.rank);
  }
  const auto unit = [](uint8_t stride) { return stride == 1; };
  if (map.modes[1] != 0 || map.modes[2] > 3 ||
      !std::all_of(map.element_strides.begin(), map.element_strides.begin() + map.rank, unit)) {
    fail("the tensor map's interleave, swizzle or element strides are not modelled");
  }
  return map;
}

Transfer tile(Warp& w, const Operand& tensor, uint32_t offset, bool stores) {
  const TensorMap map = read_map(w, tensor);
  Transfer transfer{{}, element_of(map), map.modes[4] != 0 ? kGarbage : 0};
  const int64_t size = transfer.element.bytes(), width = map.box[0] * size;
  const uint32_t span = kChunk << map.modes[2];
  if (width % kChunk != 0 || (span > kChunk && width != span)) {
    fail("a box with rows of ", width, " bytes and a swizzle of ", span, " is not modelled");
  }
  std::array<int64_t, 5> corner{};
  uint32_t rows = 1;
  for (uint32_t i = 0; i < map.rank; ++i) {
    corner[i] = static_cast<int32_t>(w.word(tensor.regs[i + 1], w.lane));
    if (stores && corner[i] < 0) fail("a TMA store cannot start at coordinate ", corner[i]);
    if (i > 0) rows *= map.box[i];
  }
  if (corner[0] * size % kChunk != 0) {
    fail("the box is misaligned: its innermost coordinate, ", corner[0],
         ", must come to a multiple of 16 bytes");
  }
  transfer.pieces.reserve(rows * width / kChunk);
  for (uint32_t row = 0; row < rows; ++row) {
    uint64_t address = map.address;
    int64_t end = static_cast<int64_t>(map.sizes[0]) * size;
    for (uint32_t i = 1, rest = row; i < map.rank; rest /= map.box[i++]) {
      const auto at = static_cast<uint64_t>(corner[i] + rest % map.box[i]);
      if (at >= map.sizes[i]) end = 0;
      address += at * map.strides[i - 1];
    }
    for (int64_t x = corner[0] * size; x < corner[0] * size + width; x += kChunk) {
      const uint32_t valid = x < 0 ? 0 : std::clamp<int64_t>(end - x, 0, kChunk);
      uint8_t* memory = valid > 0 ? global_memory(w.machine(), address + x, valid) : nullptr;
      transfer.pieces.push_back({swizzled(offset, span), valid, memory});
      offset += kChunk;
    }
  }
  return transfer;
}

void check_size(uint32_t bytes) {
  if (bytes % kChunk != 0) fail("a bulk copy of ", bytes, " bytes is not a multiple of 16");
}

Transfer line(uint8_t* memory, uint32_t offset, uint32_t bytes, Type element) {
  Transfer transfer{{}, element};
  for (uint32_t at = 0; at < bytes; at += kChunk) {
    transfer.pieces.push_back({offset + at, kChunk, memory + at});
  }
  return transfer;
}

// The side of a bulk copy that is in global memory.
struct GlobalSide {
  Operand operand;
  bool is_tensor = false;
  Reg size = kSink;
  Type element;

  uint32_t alignment() const { return is_tensor ? 128 : kChunk; }

  Transfer transfer(Warp& w, uint32_t offset, bool stores) const {
    if (is_tensor) return tile(w, operand, offset, stores);
    const uint64_t address = Address(Space::Global, operand).of(w);
    const uint32_t bytes = w.word(size, w.lane);
    check_size(bytes);
    check_aligned(address, kChunk, "global");
    return line(bytes > 0 ? global_memory(w.machine(), address, bytes) : nullptr, offset, bytes,
                element);
  }
};

void start_load(Warp& w, Block& block, const std::shared_ptr<const Transfer>& transfer,
                uint32_t barrier, const std::function<void()>& then = {}) {
  mbarrier_at(block, barrier);
  for (const Piece& piece : transfer->pieces) {
    block.shared.begin_write(piece.offset, kChunk, w.at->line, false);
  }
  w.cluster().later(w.origin(), [&block, transfer, barrier, then] {
    for (const Piece& piece : transfer->pieces) {
      uint8_t* to = block.shared.data(piece.offset);
      std::memcpy(to, std::array{transfer->fill, transfer->fill}.data(), kChunk);
      if (piece.valid > 0) std::memcpy(to, piece.memory, piece.valid);
      block.shared.end_write(piece.offset, kChunk);
    }
    if (then) then();
    add_bytes(block, barrier, -static_cast<int64_t>(transfer->pieces.size() * kChunk));
  });
}

Handler bulk_load(Decoder& d, Space space, size_t rank) {
  const bool multicasts = d.take("multicast::cluster");
  const Address to(space, d.input(1));
  GlobalSide from{d.input(rank + 1), rank > 0, kSink, {}};
  if (rank == 0) from.size = d.source();
  const Address barrier(space, d.input(1));
  const Reg targets = multicasts ? d.source() : kSink;
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      const Place place = shared_place(w, to, from.alignment());
      const Place signal = shared_place(w, barrier, 8);
      if (place.block != signal.block) fail("the data and the mbarrier are in different blocks");
      const auto transfer = std::make_shared<const Transfer>(from.transfer(w, place.offset, false));
      uint32_t ranks = multicasts ? w.word(targets, lane) & 0xFFFF : 1U << place.block->rank;
      for (; ranks != 0; ranks &= ranks - 1) {
        start_load(w, peer(w, std::countr_zero(ranks)), transfer, signal.offset);
      }
    });
    return Step::Next;
  };
}

Handler bulk_between_blocks(Decoder& d) {
  const Address to(Space::ClusterShared, d.input(1)), from(Space::Shared, d.input(1));
  const Reg size = d.source();
  const Address barrier(Space::ClusterShared, d.input(1));
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      const Place place = shared_place(w, to, kChunk), signal = shared_place(w, barrier, 8);
      if (place.block != signal.block) fail("the data and the mbarrier are in different blocks");
      const uint32_t start = shared_place(w, from, kChunk).offset, bytes = w.word(size, lane);
      check_size(bytes);
      Block* own = w.block;
      for (uint32_t at = 0; at < bytes; at += kChunk) {
        own->shared.begin_read(start + at, 1U << w.index, w.at->line);
      }
      const auto transfer =
          std::make_shared<const Transfer>(line(own->shared.data(start), place.offset, bytes, {}));
      start_load(w, *place.block, transfer, signal.offset, [=] {
        check_running(*own);
        for (uint32_t at = 0; at < bytes; at += kChunk) own->shared.end_read(start + at);
      });
    });
    return Step::Next;
  };
}

void write_out(const Transfer& transfer, const uint8_t* data, std::optional<Reduction> how) {
  const int size = transfer.element.bytes();
  for (const Piece& piece : transfer.pieces) {
    if (!how && piece.valid > 0) std::memcpy(piece.memory, data, piece.valid);
    for (uint32_t at = 0; how && at < piece.valid; at += size) {
      uint64_t old = 0, value = 0;
      std::memcpy(&old, piece.memory + at, size);
      std::memcpy(&value, data + at, size);
      value = reduce(*how, transfer.element, old, value);
      std::memcpy(piece.memory + at, &value, size);
    }
    data += kChunk;
  }
}

Handler bulk_store(Decoder& d, size_t rank, bool reduces) {
  d.require({"bulk_group"});
  const auto how = reduces ? std::optional(take_reduction(d)) : std::nullopt;
  GlobalSide to{d.input(rank + 1), rank > 0, kSink, {}};
  const Address from(Space::Shared, d.input(1));
  if (rank == 0) to.size = d.source();
  if (rank == 0 && reduces) d.take("noftz"), to.element = d.type();
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      Transfer transfer = to.transfer(w, shared_place(w, from, to.alignment()).offset, true);
      BulkStore store{w.threads[lane].store_group, w.at->line, {}, {}};
      std::vector<uint8_t> data;
      for (const Piece& piece : transfer.pieces) {
        const uint8_t* chunk = w.block->shared.begin_read(piece.offset, 1U << w.index, w.at->line);
        data.insert(data.end(), chunk, chunk + kChunk);
        store.chunks.push_back(piece.offset);
      }
      store.write = [transfer = std::move(transfer), data = std::move(data), how] {
        write_out(transfer, data.data(), how);
      };
      if (w.machine().random() % 4 == 0) std::exchange(store.write, {})();
      w.threads[lane].stores.push_back(std::move(store));
    });
    return Step::Next;
  };
}

Handler wait_for_stores(Decoder& d) {
  const bool only_reads = d.take("read");
  const Reg allowed = d.source();
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) {
      Thread& thread = w.threads[lane];
      for (BulkStore& store : thread.stores) {
        if (store.group + w.word(allowed, lane) >= thread.store_group) break;
        for (const uint32_t chunk : std::exchange(store.chunks, {}))
          w.block->shared.end_read(chunk);
        if (!only_reads && store.write) std::exchange(store.write, {})();
      }
      std::erase_if(thread.stores, [](const BulkStore& s) { return s.chunks.empty() && !s.write; });
    });
    return Step::Next;
  };
}

Handler commit(uint64_t Thread::* group) {
  return [=](Warp& w, Mask mask) {
    each_lane(w, mask, [&](int lane) { ++(w.threads[lane].*group); });
    return Step::Next;
  };
}

Handler bulk_copy(Decoder& d, bool reduces) {
  const size_t rank = d.take("tensor") ? 1 + d.require({"1d", "2d", "3d", "4d", "5d"}) : 0;
  d.take("tile");
  if (d.take("prefetch")) {
    d.require({"L2"});
    d.require({"global"});
    d.input(rank + 1);
    if (rank == 0) d.source();
    return no_effect();
  }
  const Space to = take_space(d), from = take_space(d);
  if (to == Space::Global) return bulk_store(d, rank, reduces);
  if (reduces) fail("a reduction into shared memory is not modelled");
  d.require({"mbarrier::complete_tx::bytes"});
  return from == Space::Global ? bulk_load(d, to, rank) : bulk_between_blocks(d);
}

}  // namespace

Handler decode_copy(Decoder& d) {
  if (d.name() != "cp") return {};
  d.require({"async"});
  if (!d.take("bulk")) {
    if (d.take("commit_group")) return commit(&Thread::copy_group);
    if (d.take("mbarrier")) return arrive_after_copies(d);
    const int wait = d.choose({"wait_group", "wait_all"});
    return wait >= 0 ? wait_for_copies(d, wait == 1) : copy_async(d);
  }
  if (d.take("commit_group")) return commit(&Thread::store_group);
  if (d.take("wait_group")) return wait_for_stores(d);
  Handler handler = bulk_copy(d, d.take("reduce"));
  if (d.take("L2::cache_hint")) d.source();
  return handler;
}

}  // namespace simulator
