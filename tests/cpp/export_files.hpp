// A small native export, written to a folder of its own.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "op/file.hpp"
#include "safetensors_file.hpp"
#include "support.hpp"

namespace kernship::core {

// Its one launch takes x, a weight of 2x3 floats that is stored transposed, a state of one float,
// and a state of 100 floats that starts at zero.
class ExportFiles {
 public:
  ExportFiles() {
    std::filesystem::create_directory(folder);
    op.name = "model";
    op.held = {{{}, "weight", kDLFloat, 32, {2, 3}, {1, 2}, false, 256},
               {{}, "count", kDLFloat, 32, {}, {}, true, 256},
               {{}, "cache", kDLFloat, 32, {1, 100}, {100, 1}, true, 256}};
    op.weights_file = "model.1.safetensors";
    op.variants[0].steps = {
        launch_step({kernel(op, {pointer(0), pointer(1), pointer(2), pointer(3)})})};
    values.resize(107);
  }
  ~ExportFiles() { std::filesystem::remove_all(folder); }
  ExportFiles(const ExportFiles&) = delete;
  ExportFiles& operator=(const ExportFiles&) = delete;

  [[nodiscard]] std::vector<uint8_t> weights() const {
    return safetensors_file(
        header, {reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(float)});
  }

  // In place, as `cp` would.
  void overwrite_weights(std::span<const uint8_t> bytes) const {
    std::ofstream(weights_path(), std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }

  void write_op() const { save_op(*Op::build(op), op_path); }

  void write() {
    overwrite_weights(weights());
    op.weights_checksum = file_checksum(weights());
    write_op();
  }

  [[nodiscard]] std::filesystem::path weights_path() const { return folder / op.weights_file; }

  const std::filesystem::path folder = cat(testing::TempDir(), "kernship export-", getpid());
  const std::filesystem::path op_path = folder / "model.ksop";
  OpData op = small_op();
  std::string header = R"({"__metadata__":{"format":"pt"},)"
                       R"("weight":{"dtype":"F32","shape":[3,2],"data_offsets":[0,24]},)"
                       R"("count":{"dtype":"F32","shape":[],"data_offsets":[24,28]},)"
                       R"("cache":{"dtype":"F32","shape":[1,100],"data_offsets":[28,428]}})";
  std::vector<float> values{1, 2, 3, 4, 5, 6, 10};
};

}  // namespace kernship::core
