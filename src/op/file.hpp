// The files of an op. Loading and saving throw KS_IO_ERROR, with the path.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "op/op.hpp"

namespace kernship::core {

// Reads no more than the header promises, so a huge or endless file is refused at once.
std::shared_ptr<const Op> load_op(const std::string& path);

// Writes beside the target and renames, so that a failure leaves an earlier file whole.
void save_op(const Op& op, const std::string& path);

// Of a file of weights: the digest of the digests of its chunks, as in serving/checksums.py.
std::string file_checksum(std::span<const uint8_t> file);

}  // namespace kernship::core
