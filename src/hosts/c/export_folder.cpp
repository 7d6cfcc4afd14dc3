#include "hosts/c/export_folder.hpp"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <vector>

#include "op/error.hpp"
#include "op/file.hpp"
#include "op/limits.hpp"

namespace kernship::core {
namespace {

namespace fs = std::filesystem;

// Hidden files are left out: archivers and unfinished writes leave such ones.
std::vector<std::string> files_in(const fs::path& folder, const char* extension) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); at != fs::directory_iterator();
       at.increment(error)) {
    const std::string name = at->path().filename();
    if (name.ends_with(extension) && !name.starts_with('.')) names.push_back(name);
  }
  if (error) fail(KS_IO_ERROR, "cannot read ", folder.string(), ": ", error.message());
  std::ranges::sort(names);
  return names;
}

fs::path find_op(const fs::path& path) {
  // What cannot be looked at is reported when it is read as a file.
  if (std::error_code ignored; !fs::is_directory(path, ignored)) return path;
  const std::vector<std::string> ops = files_in(path, ".ksop");
  if (ops.size() > 1) {
    fail(KS_BAD_ARGUMENT, path.string(), " has several ops (",
         join(ops, ", ", std::identity(), kMaxMessageList), "); give the path of one");
  }
  if (!ops.empty()) return path / ops[0];
  if (!files_in(path, ".onnx").empty()) {
    fail(KS_UNSUPPORTED, path.string(),
         " has only an ONNX export; export again with \"native\" in backends");
  }
  fail(KS_IO_ERROR, path.string(), " has no export: there is no .ksop file in it");
}

fs::path find_weights(const OpData& op, const fs::path& op_path) {
  const std::string& name = op.weights_file;
  if (name.empty()) {
    fail(KS_BAD_OP, op_path.string(),
         ": the op has weights or state and names no file for them, so it is not an export's");
  }
  if (name == "." || name == ".." || name.find_first_of(std::string{'/', '\0'}) != name.npos) {
    fail(KS_BAD_OP, op_path.string(), ": the op's weights must be in a file beside it");
  }
  return op_path.parent_path() / name;
}

}  // namespace

Export load_export(const std::string& path) {
  const fs::path op_path = find_op(path);
  std::shared_ptr<const Op> op = load_op(op_path);
  while (!op->data().held.empty()) {
    try {
      return {op, std::make_unique<WeightFile>(op->data(), find_weights(op->data(), op_path))};
    } catch (const Failure&) {
      // A new export may have replaced the op, and removed its weights, since it was read.
      const std::string tried = op->data().weights_file;
      op = load_op(op_path);
      if (op->data().weights_file == tried) throw;
    }
  }
  return {op, nullptr};
}

}  // namespace kernship::core
