// The reader of safetensors files. An input is a whole file.
#include "hosts/c/safetensors.hpp"
#include "op/error.hpp"
#include "safetensors_file.hpp"
#include "target.hpp"

namespace kernship::fuzz {

std::vector<Bytes> seeds() {
  return {core::safetensors_file("{}", {}),
          core::safetensors_file(R"({"w":{"dtype":"F32","shape":[2,8],"data_offsets":[0,64]}})",
                                 Bytes(64)),
          core::safetensors_file(R"({"__metadata__":{"format":"pt"},)"
                                 R"("\u00e9":{"dtype":"I64","shape":[],"data_offsets":[0,8]},)"
                                 R"("none":{"dtype":"BF16","shape":[0,3],"data_offsets":[8,8]},)"
                                 R"("b":{"dtype":"U8","shape":[192],"data_offsets":[8,200]}}  )",
                                 Bytes(200))};
}

bool exercise(std::span<const uint8_t> input) {
  try {
    for (const auto& [key, tensor] : core::read_safetensors(input)) {
      const auto start = static_cast<size_t>(tensor.bytes.data() - input.data());
      require(start >= sizeof(uint64_t) && start <= input.size() &&
                  tensor.bytes.size() <= input.size() - start,
              "a tensor lies inside the file");
    }
    return true;
  } catch (const core::Failure& failure) {
    require(failure.status() == KS_BAD_OP, "a bad file is KS_BAD_OP");
    return false;
  }
}

}  // namespace kernship::fuzz
