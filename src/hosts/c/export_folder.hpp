// Finds the files of a native export.
#pragma once

#include <memory>
#include <string>

#include "hosts/c/weight_file.hpp"
#include "op/op.hpp"

namespace kernship::core {

struct Export {
  std::shared_ptr<const Op> op;
  std::unique_ptr<const WeightFile> weights;  // null if the op holds no tensors
};

// `path` is a folder with one op, or an op's file.
Export load_export(const std::string& path);

}  // namespace kernship::core
