// Runs a captured RMSNorm through kernship's own interface, and checks it on the host.
//
//   run_op rmsnorm.ksop
#include <array>
#include <cmath>
#include <iostream>
#include <kernship/kernship.hpp>
#include <vector>

#include "cuda_helpers.hpp"

namespace {

std::vector<float> wave(int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i)) + 0.5F;
  return values;
}

bool is_right(const kernship::Op& op, kernship::Context& context, int64_t rows, CUstream stream) {
  constexpr DLDevice kGpu{kDLCUDA, 0};
  constexpr DLDataType kFloat{kDLFloat, 32, 1};
  constexpr double kEpsilon = 1e-3;
  const int64_t width = op.inputs()[0].shape[1];
  const std::vector<float> x = wave(rows * width);
  const std::vector<float> weight = wave(width);
  const DeviceBuffer device_x(x);
  const DeviceBuffer device_weight(weight);

  std::array<int64_t, 2> shape{rows, width};
  const std::array inputs{DLTensor{device_x.data(), kGpu, 2, kFloat, shape.data(), nullptr, 0},
                          DLTensor{device_weight.data(), kGpu, 1, kFloat, &shape[1], nullptr, 0}};
  const std::array scalars{kernship::float_scalar(kEpsilon)};
  std::vector<ks_layout> layouts = op.infer_outputs(inputs, scalars);
  const DeviceBuffer result(layouts[0].bytes);
  const std::array outputs{kernship::tensor_of(layouts[0], result.data(), kGpu)};
  const size_t workspace_bytes = context.workspace_size(inputs, scalars);
  const DeviceBuffer workspace(workspace_bytes);
  context.run(inputs, outputs, workspace.data(), workspace_bytes, stream, scalars);

  const std::vector<float> y = result.read<float>(x.size());
  bool right = true;
  for (int64_t first = 0; first < rows * width; first += width) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += x[first + i] * x[first + i];
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + kEpsilon);
    for (int64_t i = 0; i < width; ++i) {
      right &= std::abs(y[first + i] - x[first + i] * scale * weight[i]) < 1e-5;
    }
  }
  return right;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: run_op rmsnorm.ksop");
  const kernship::Op op = kernship::Op::load(argv[1]);
  kernship::Context context = op.prepare(0);

  CUstream stream = start_stream(0);
  bool all_right = true;
  for (const int64_t rows : {1, 17, 64, 1001}) {
    const bool right = is_right(op, context, rows, stream);
    std::cout << rows << " rows: " << (right ? "right" : "WRONG") << '\n';
    all_right &= right;
  }
  return all_right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
