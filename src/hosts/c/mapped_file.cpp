#include "hosts/c/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "op/error.hpp"

namespace kernship::core {
namespace {

using Status = struct stat;

// All zeros if it cannot be read, which counts as an empty file of no kind.
Status status_of(int descriptor) {
  Status status{};
  return fstat(descriptor, &status) == 0 ? status : Status{};
}

std::pair<int64_t, int64_t> modified(const Status& status) {
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void* start_of(std::span<const uint8_t> bytes) { return const_cast<uint8_t*>(bytes.data()); }

}  // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
MappedFile::MappedFile(const std::string& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  const auto give_up = [&](const std::string& reason) {
    if (descriptor_ >= 0) close(descriptor_);
    fail(KS_IO_ERROR, "cannot read ", path, ": ", reason);
  };
  if (descriptor_ < 0) give_up(std::generic_category().message(errno));
  const Status status = status_of(descriptor_);
  if (!S_ISREG(status.st_mode)) give_up("it is not a regular file");
  modified_ = modified(status);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  const void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (start == MAP_FAILED) give_up(std::generic_category().message(errno));
  bytes_ = {static_cast<const uint8_t*>(start), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(start_of(bytes_), bytes_.size());
  close(descriptor_);
}

bool MappedFile::shrank() const {
  return std::cmp_less(status_of(descriptor_).st_size, bytes_.size());
}

bool MappedFile::touched() const { return modified(status_of(descriptor_)) != modified_; }

void MappedFile::release_pages() const { madvise(start_of(bytes_), bytes_.size(), MADV_DONTNEED); }

}  // namespace kernship::core
