#pragma once

#include <span>
#include <string>
#include <vector>

#include "hosts/c/mapped_file.hpp"
#include "op/op.hpp"

namespace kernship::core {

// The values of an op's held tensors, in the mapped file that it was exported with.
class WeightFile {
 public:
  // Throws KS_IO_ERROR if the file cannot be read, and KS_BAD_OP unless it is the op's own, whole.
  WeightFile(const OpData& op, const std::string& path);

  // The bytes of one held tensor, in the order that they have in device memory.
  [[nodiscard]] std::span<const uint8_t> values(size_t held) const { return values_[held]; }

  // Calls `reader`, which may use `values`. Throws if the file was overwritten since it was opened.
  template <typename Reader>
  void read(Reader reader) const {
    if (file_.shrank()) refuse_overwritten();
    reader();
    if (file_.touched() && !has_checksum()) refuse_overwritten();
    file_.release_pages();
  }

 private:
  [[nodiscard]] bool has_checksum() const;
  [[noreturn]] void refuse_overwritten() const;

  std::string path_;
  std::string checksum_;
  MappedFile file_;
  std::vector<std::span<const uint8_t>> values_;
};

}  // namespace kernship::core
