#include "hosts/c/weights.hpp"

#include <bit>
#include <cstring>

#include "runtime/side_stream.hpp"

namespace kernship::core {
namespace {

// Each byte equals the next, and the first is zero.
bool all_zero(std::span<const uint8_t> bytes) {
  return bytes.empty() ||
         (bytes[0] == 0 && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace

Weights::Weights(const OpData& op, std::unique_ptr<const WeightFile> file)
    : file_(std::move(file)), offsets_(op.held.size()) {
  std::vector<size_t> weights;
  std::vector<size_t> zeroed;
  file_->read([&] {
    for (size_t held = 0; held < op.held.size(); ++held) {
      if (op.held[held].written) {
        (all_zero(file_->values(held)) ? zeroed : uploaded_).push_back(held);
      } else {
        weights.push_back(held);
      }
    }
  });
  const auto place = [&](const std::vector<size_t>& tensors, size_t at) {
    for (const size_t held : tensors) {
      offsets_[held] = at;
      at += (file_->values(held).size() + kAlignment - 1) / kAlignment * kAlignment;
    }
    return at;
  };
  copied_bytes_ = place(uploaded_, 0);
  shared_bytes_ = place(weights, copied_bytes_);
  state_bytes_ = place(zeroed, copied_bytes_);
  uploaded_.insert(uploaded_.end(), weights.begin(), weights.end());
}

std::shared_ptr<const DeviceMemory> Weights::on(const Device& device) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const DeviceMemory> block = blocks_[device.context].lock();
  if (!block) {
    block = std::make_shared<DeviceMemory>(device, shared_bytes_, "allocating the weights");
    file_->read([&] { upload(device, block->address()); });
    blocks_[device.context] = block;
  }
  return block;
}

void Weights::upload(const Device& device, CUdeviceptr block) const {
  const Driver& driver = *device.driver;
  run_and_wait(device, "copying the weights", [&](CUstream stream) {
    for (const size_t held : uploaded_) {
      const std::span<const uint8_t> values = file_->values(held);
      if (values.empty()) continue;
      driver.check(
          driver.cuMemcpyHtoDAsync(block + offsets_[held], values.data(), values.size(), stream),
          "copying the weights");
    }
  });
}

ContextMemory::ContextMemory(Weights& weights, Context& context)
    : weights_(weights),
      device_(context.device()),
      shared_(weights.on(device_)),
      state_(device_, weights.state_bytes(), "allocating the state") {
  run_and_wait(device_, "resetting the state", [&](CUstream stream) { reset_state(stream); });
  bind(context);
}

void ContextMemory::bind(Context& context) const {
  std::vector<DLTensor> tensors;
  for (const Held& held : context.binding().op().held) {
    const CUdeviceptr block = held.written ? state_.address() : shared_->address();
    // DLPack's lists are not const, but nothing writes them.
    tensors.push_back(
        {std::bit_cast<void*>(block + weights_.offset(tensors.size())), context.tensor_device(),
         static_cast<int32_t>(held.sizes.size()), dlpack_dtype(held.dtype_code, held.dtype_bits),
         const_cast<int64_t*>(held.sizes.data()), const_cast<int64_t*>(held.strides.data()), 0});
  }
  context.hold(tensors);
}

void ContextMemory::reset_state(CUstream stream) const {
  const Driver& driver = *device_.driver;
  const ContextScope scope(device_);
  const size_t copied = weights_.copied_bytes();
  const size_t zeroed = weights_.state_bytes() - copied;
  if (copied > 0) {
    driver.check(driver.cuMemcpyDtoDAsync(state_.address(), shared_->address(), copied, stream),
                 "resetting the state");
  }
  if (zeroed > 0) {
    driver.check(driver.cuMemsetD8Async(state_.address() + copied, 0, zeroed, stream),
                 "resetting the state");
  }
}

}  // namespace kernship::core
