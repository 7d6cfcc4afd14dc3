// Generates greedy tokens from a Llama that export_llama.py exported, and prints their ids.
//
//   generate FOLDER COUNT ID...      (the ids are the prompt's)
#include <array>
#include <charconv>
#include <iostream>
#include <kernship/kernship.hpp>
#include <string>
#include <vector>

#include "cuda_helpers.hpp"

namespace {

int64_t parse_number(const std::string& text) {
  int64_t number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end || number < 0) {
    throw std::runtime_error("expected a whole number, got " + text);
  }
  return number;
}

void generate(const std::string& folder, const std::vector<int64_t>& prompt, int64_t count) {
  // The context has the weights, and the KV cache as its state.
  kernship::Context context = kernship::Context::open(folder, 0);
  CUstream stream = start_stream(0);

  std::array<int64_t, 2> shape{1, 1};
  const auto token_in = [&](const DeviceBuffer& buffer) {
    return DLTensor{buffer.data(), context.device(), 2, {kDLInt, 64, 1}, shape.data(), nullptr, 0};
  };
  const DeviceBuffer given(sizeof(int64_t));
  const DeviceBuffer predicted(sizeof(int64_t));
  const std::array inputs{token_in(given)};
  const std::array outputs{token_in(predicted)};
  const size_t workspace_bytes = context.workspace_size(inputs);
  const DeviceBuffer workspace(workspace_bytes);

  const auto token_after = [&](int64_t token) {
    given.write(std::vector{token});
    context.run(inputs, outputs, workspace.data(), workspace_bytes, stream);
    return predicted.read<int64_t>(1)[0];
  };
  for (size_t i = 0; i + 1 < prompt.size(); ++i) token_after(prompt[i]);
  int64_t token = prompt.back();
  for (int64_t i = 0; i < count; ++i) {
    token = token_after(token);
    std::cout << (i == 0 ? "" : " ") << token << std::flush;
  }
  std::cout << '\n' << std::flush;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: generate FOLDER COUNT ID...");
  std::vector<int64_t> prompt;
  for (int i = 3; i < argc; ++i) prompt.push_back(parse_number(argv[i]));
  generate(argv[1], prompt, parse_number(argv[2]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
