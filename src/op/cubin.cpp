#include "op/cubin.hpp"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "op/error.hpp"

namespace kernship::core {
namespace {

using Bytes = std::span<const uint8_t>;

// A section .nv.info.<kernel> is a list of records: format, attribute, and a 16-bit field that is
// the length of a payload in the sized format and the value itself in the others.
struct Record {
  uint8_t format;
  uint8_t attribute;
  uint16_t length;
};
constexpr uint8_t kSizedFormat = 4;
constexpr uint8_t kParamInfo = 0x17;
constexpr uint8_t kLargeParamInfo = 0x45;  // used once the parameters exceed 4 KiB

struct ParamInfo {
  uint32_t index;
  uint16_t ordinal;
  uint16_t offset;
  uint32_t packed;
};

Bytes part(Bytes bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    fail(KS_BAD_OP, "a cubin is malformed: a table reaches past its end");
  }
  return bytes.subspan(offset, size);
}

template <typename T>
T read(Bytes bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, part(bytes, offset, sizeof value).data(), sizeof value);
  return value;
}

Bytes find_section(Bytes cubin, const Elf64_Ehdr& header, const std::string& name) {
  const Bytes table = part(cubin, header.e_shoff, uint64_t{header.e_shnum} * sizeof(Elf64_Shdr));
  const auto section = [&](size_t i) { return read<Elf64_Shdr>(table, i * sizeof(Elf64_Shdr)); };
  const Elf64_Shdr strings = section(header.e_shstrndx);
  const Bytes names = part(cubin, strings.sh_offset, strings.sh_size);
  for (size_t i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr found = section(i);
    if (found.sh_name < names.size() && name.size() < names.size() - found.sh_name &&
        std::memcmp(&names[found.sh_name], name.c_str(), name.size() + 1) == 0) {
      return part(cubin, found.sh_offset, found.sh_size);
    }
  }
  fail(KS_BAD_OP, "a cubin has no section ", name, ", so it does not hold that kernel");
}

}  // namespace

KernelTable read_kernel_table(Bytes cubin, std::string_view entry) {
  const auto header = read<Elf64_Ehdr>(cubin, 0);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
      header.e_machine != EM_CUDA || header.e_shentsize != sizeof(Elf64_Shdr)) {
    fail(KS_BAD_OP, "a binary is not a 64-bit cubin");
  }
  const Bytes info = find_section(cubin, header, cat(".nv.info.", entry));
  std::map<uint16_t, uint32_t> sizes;
  for (size_t at = 0; at < info.size();) {
    const auto record = read<Record>(info, at);
    at += sizeof record;
    if (record.format != kSizedFormat) continue;
    const Bytes payload = part(info, at, record.length);
    at += record.length;
    if (record.attribute != kParamInfo && record.attribute != kLargeParamInfo) continue;
    const auto param = read<ParamInfo>(payload, 0);
    sizes[param.ordinal] =
        record.attribute == kParamInfo ? param.packed >> 18 : param.packed & 0xffff;
  }
  KernelTable table;
  // Version 8 of the cubin ABI moved the architecture up by one byte.
  table.arch = (header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0)) & 0xff;
  for (const auto& [ordinal, bytes] : sizes) {
    if (ordinal != table.param_bytes.size()) {
      fail(KS_BAD_OP, "the parameter table of ", entry, " has a gap");
    }
    table.param_bytes.push_back(bytes);
  }
  return table;
}

}  // namespace kernship::core
