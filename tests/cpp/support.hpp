#pragma once

#include <elf.h>
#include <gtest/gtest.h>

#include <cstring>

#include "emulation/host_driver.hpp"
#include "op/error.hpp"

namespace kernship::core {

// An sm_90 ELF with only the parameter table of k(pointer, 16-bit integer).
inline std::vector<uint8_t> cubin() {
  struct Image {
    Elf64_Ehdr header{};
    std::array<char, 16> names{".nv.info.k"};
    std::array<uint32_t, 8> info{0xc1704, 0, 0, 8 << 18, 0xc1704, 0, 1, 2 << 18};
    std::array<Elf64_Shdr, 2> sections{};
  } image;
  std::memcpy(image.header.e_ident, ELFMAG "\2", SELFMAG + 1);
  image.header.e_machine = EM_CUDA;
  image.header.e_flags = 90;
  image.header.e_shoff = offsetof(Image, sections);
  image.header.e_shentsize = sizeof(Elf64_Shdr);
  image.header.e_shnum = 2;
  image.sections[0] = {15, 0, 0, 0, offsetof(Image, names), sizeof image.names, 0, 0, 0, 0};
  image.sections[1] = {0, 0, 0, 0, offsetof(Image, info), sizeof image.info, 0, 0, 0, 0};
  const auto bytes = std::bit_cast<std::array<uint8_t, sizeof image>>(image);
  return {bytes.begin(), bytes.end()};
}

// Launches k(x, n) on a grid of (1, n, 1), with 32 threads if 16 divides n and otherwise with 1.
inline OpData small_op() {
  OpData op;
  const auto add = [&](ExprKind kind, uint32_t a, uint32_t b, int64_t value) {
    op.exprs.emplace_back(kind, a, b, 0, value);
    return static_cast<uint32_t>(op.exprs.size() - 1);
  };
  const auto number = [&](int64_t value) { return add(ExprKind::Int, 0, 0, value); };
  const uint32_t zero = number(0);
  const uint32_t one = number(1);
  const uint32_t n = add(ExprKind::Symbol, 0, 0, 0);
  op.symbols.emplace_back().max = 70000;
  op.archs = {90};
  op.binaries = {{{}, "k", 90, cubin(), "", ""}};
  op.inputs = {{{}, "x", kDLFloat, 32, {n}, {one}}};
  Alternative general;
  general.guard = one;
  general.grid = {one, n, one};
  general.block = general.cluster = {one, one, one};
  general.params = {{{}, "x", ParamKind::Pointer, 8, zero, 0}, {{}, "n", ParamKind::Int, 2, n, 0}};
  Alternative special = general;
  special.guard = add(ExprKind::Eq, add(ExprKind::Mod, n, number(16), 0), zero, 0);
  special.block = {number(32), one, one};
  op.variants.emplace_back().guard = one;
  op.variants[0].steps.emplace_back().alternatives = {special, general};
  return op;
}

inline uint32_t constant(OpData& op, int64_t value) {
  op.exprs.emplace_back(ExprKind::Int, 0, 0, 0, value);
  return op.exprs.size() - 1;
}

inline Alternative& general(OpData& op) { return op.variants[0].steps[0].alternatives[1]; }

template <typename Body>
testing::AssertionResult refuses(Body body, const char* cause) {
  try {
    body();
  } catch (const Failure& failure) {
    return testing::AssertionResult(std::strstr(failure.what(), cause) != nullptr)
           << failure.what();
  }
  return testing::AssertionFailure() << "nothing was refused";
}

}  // namespace kernship::core
