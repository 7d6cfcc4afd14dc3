#include "op/file.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "op/error.hpp"

namespace kernship::core {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr size_t kChecksumChunkBytes = size_t{16} << 20;  // stored checksums depend on this

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

[[noreturn]] void cannot(const char* verb, const std::string& path, int error) {
  fail(KS_IO_ERROR, "cannot ", verb, " ", path, ": ", std::generic_category().message(error));
}

// In chunks, so that memory follows what the file holds and not what it promises.
void read_up_to(size_t size, std::FILE* file, std::vector<uint8_t>& bytes) {
  while (bytes.size() < size && std::feof(file) == 0 && std::ferror(file) == 0) {
    const size_t at = bytes.size();
    bytes.resize(std::min(size, at + kChunkBytes));
    bytes.resize(at + std::fread(&bytes[at], 1, bytes.size() - at, file));
  }
}

}  // namespace

std::shared_ptr<const Op> load_op(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) cannot("read", path, errno);
  std::vector<uint8_t> bytes;
  try {
    read_up_to(kHeaderBytes, file.get(), bytes);
    // One byte more shows a file that is too long.
    if (std::ferror(file.get()) == 0) read_up_to(Op::promised_size(bytes) + 1, file.get(), bytes);
    if (std::ferror(file.get()) == 0) return Op::parse(bytes);
  } catch (const Failure& failure) {
    fail(failure.status(), path, ": ", failure.what());
  }
  cannot("read", path, errno);
}

void save_op(const Op& op, const std::string& path) {
  const std::vector<uint8_t> bytes = op.serialize();
  // Not the process id, which containers that share a volume have in common.
  const std::string partial =
      cat(path.substr(0, path.rfind('/') + 1), ".", std::hex, std::random_device()(), ".partial");
  std::FILE* file = std::fopen(partial.c_str(), "wbxe");
  if (file == nullptr) cannot("write", path, errno);
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  if (std::fclose(file) != 0 || !written || std::rename(partial.c_str(), path.c_str()) != 0) {
    const int error = errno;
    std::remove(partial.c_str());
    cannot("write", path, error);
  }
}

std::string file_checksum(std::span<const uint8_t> file) {
  std::string digests;
  for (size_t at = 0; at < file.size(); at += kChecksumChunkBytes) {
    digests += Digest::of(file.subspan(at, std::min(kChecksumChunkBytes, file.size() - at))).hex();
  }
  return Digest::of({reinterpret_cast<const uint8_t*>(digests.data()), digests.size()}).hex();
}

}  // namespace kernship::core
