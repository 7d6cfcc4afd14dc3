// Runs the exported transformer block in ONNX Runtime, and compares it with eager's saved result.
//
//   run_model FOLDER      (as prepare.py wrote it)
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <vector>

namespace {

std::vector<float> read_floats(const std::filesystem::path& path) {
  const auto bytes = std::filesystem::file_size(path);
  std::vector<float> values(bytes / sizeof(float));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(bytes));
  return values;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: run_model FOLDER");
  const auto folder = std::filesystem::absolute(argv[1]);

  const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary((folder / "libkernship_onnxruntime.so").c_str());
  Ort::CUDAProviderOptions cuda;
  cuda.Update({{"use_tf32", "0"}});  // as in PyTorch
  options.AppendExecutionProvider_CUDA_V2(*cuda);
  Ort::Session session(environment, (folder / "block.onnx").c_str(), options);

  std::vector<float> x = read_floats(folder / "input.bin");
  const std::vector<float> expected = read_floats(folder / "expected.bin");
  const std::array<int64_t, 3> shape{3, static_cast<int64_t>(x.size()) / 3 / 128, 128};
  const Ort::Value input =
      Ort::Value::CreateTensor(Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault),
                               x.data(), x.size(), shape.data(), shape.size());
  const char* input_name = "x";
  const char* output_name = "output";
  const auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);

  const auto close = [](float a, float b) { return std::abs(a - b) < 1e-4F; };
  const auto* y = outputs[0].GetTensorData<float>();
  const size_t count = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
  const bool right = std::equal(y, y + count, expected.begin(), expected.end(), close);
  std::cout << count << " values: " << (right ? "right" : "WRONG") << '\n';
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
