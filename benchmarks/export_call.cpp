// Times the opening of any native export, and repeated calls of it on inputs of zeros.
//
//   export_call FOLDER [SIZE...]      (one SIZE for each dynamic dimension of each input, in order)
#include <algorithm>
#include <chrono>
#include <deque>
#include <iostream>
#include <kernship/kernship.hpp>
#include <vector>

#include "../examples/cpp/cuda_helpers.hpp"

namespace {

// The state is reset after each round, so a KV cache need only have room for one round's calls.
constexpr int kCalls = 8;
constexpr int kRounds = 51;

using Clock = std::chrono::steady_clock;

double microseconds_since(Clock::time_point began) {
  return std::chrono::duration<double, std::micro>(Clock::now() - began).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Gives the dynamic dimensions the next of `sizes`, and returns the tensor's bytes.
size_t settle(ks_tensor_info& input, std::deque<int64_t>& sizes) {
  size_t bytes = input.dtype.bits * input.dtype.lanes / 8;
  for (int64_t& size : std::span(input.shape, input.ndim)) {
    if (size < 0) {
      if (sizes.empty()) throw std::runtime_error(std::string("give the sizes of ") + input.name);
      size = sizes.front();
      sizes.pop_front();
    }
    bytes *= size;
  }
  return bytes;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: export_call FOLDER [SIZE...]");
  std::deque<int64_t> sizes;
  for (int i = 2; i < argc; ++i) sizes.push_back(std::stoll(argv[i]));
  check(cuInit(0));
  CUstream stream = start_stream(0);
  const Clock::time_point opening = Clock::now();
  kernship::Context context = kernship::Context::open(argv[1], 0);
  std::cout << "open: " << microseconds_since(opening) / 1000 << " ms\n";

  const kernship::Op op = context.op();
  std::deque<DeviceBuffer> buffers;
  std::vector<ks_tensor_info> infos = op.inputs();
  std::vector<DLTensor> inputs;
  for (ks_tensor_info& info : infos) {
    void* data = buffers.emplace_back(std::vector<char>(settle(info, sizes))).data();
    inputs.push_back({data, context.device(), info.ndim, info.dtype, info.shape, nullptr, 0});
  }
  std::vector<ks_layout> layouts = op.infer_outputs(inputs);
  std::vector<DLTensor> outputs;
  for (ks_layout& layout : layouts) {
    void* data = buffers.emplace_back(layout.bytes).data();
    outputs.push_back(kernship::tensor_of(layout, data, context.device()));
  }
  const size_t workspace_bytes = context.workspace_size(inputs);
  const DeviceBuffer workspace(workspace_bytes);

  std::vector<double> host;
  std::vector<double> finished;
  for (int round = 0; round < kRounds; ++round) {
    for (int call = 0; call < kCalls; ++call) {
      const Clock::time_point began = Clock::now();
      context.run(inputs, outputs, workspace.data(), workspace_bytes, stream);
      host.push_back(microseconds_since(began));
      check(cuStreamSynchronize(stream));
      finished.push_back(microseconds_since(began));
    }
    context.reset_state(stream);
  }
  std::cout << "first call: " << finished[0] / 1000 << " ms\n"
            << "host time of ks_run: " << median(host) << " us\n"
            << "until finished: " << median(finished) << " us\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
