#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace kernship::core {

// A regular file, mapped for reading. It stays the same file when its name is removed or reused.
class MappedFile {
 public:
  // Throws KS_IO_ERROR, with the path.
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::span<const uint8_t> bytes() const { return bytes_; }

  // Whether the file is now shorter than the mapping, whose end then cannot be read.
  [[nodiscard]] bool shrank() const;
  // Whether anything may have been written to the file since it was opened.
  [[nodiscard]] bool touched() const;

  // Gives up the pages that reading has brought into this process. They can be read again.
  void release_pages() const;

 private:
  int descriptor_;
  std::pair<int64_t, int64_t> modified_;  // seconds and nanoseconds
  std::span<const uint8_t> bytes_;
};

}  // namespace kernship::core
