#include "cli/model/training_memory.h"

#include <algorithm>
#include <array>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::model {
namespace {

constexpr auto kOptimizers = std::to_array<Optimizer>({{"sgd", 0},
                                                       {"momentum", 1},
                                                       {"adam", 2},
                                                       {"adamw", 2},
                                                       {"amsgrad", 3},
                                                       {"adamax", 2},
                                                       {"nadam", 2},
                                                       {"radam", 2},
                                                       {"adagrad", 1},
                                                       {"adadelta", 2},
                                                       {"asgd", 1},
                                                       {"rprop", 2},
                                                       {"rmsprop", 1},
                                                       {"rmsprop-momentum", 2},
                                                       {"rmsprop-centered", 2},
                                                       {"rmsprop-centered-momentum", 3}});

// fully_shard cuts a parameter along its first dimension, and pads every rank's piece to the size of the
// first.
uint64_t bytes_on_one_of(uint64_t ranks, const Tensor& tensor) {
  const bool is_parameter = tensor.role == Role::kTrained || tensor.role == Role::kFrozen;
  return is_parameter ? (tensor.rows + ranks - 1) / ranks * (tensor.bytes() / tensor.rows) : tensor.bytes();
}

}  // namespace

std::string optimizer_names() {
  std::vector<std::string> names;
  names.reserve(kOptimizers.size());
  for (const Optimizer& optimizer : kOptimizers) names.emplace_back(optimizer.name);
  return join(names, ", ");
}

Optimizer optimizer_named(const std::string& name) {
  const auto* found = std::ranges::find(kOptimizers, lower_case(name), &Optimizer::name);
  if (found == kOptimizers.end())
    throw InvalidInput(cat("must be one of ", optimizer_names(), ", not \"", name, '"'));
  return *found;
}

std::vector<placement::Tensor> costs_of(std::vector<Tensor> tensors, uint64_t states, bool state_only) {
  // BalancedOptimizer shares out the work of an optimizer without state by the values' bytes.
  const uint64_t copies = state_only ? std::max<uint64_t>(states, 1) : 1 + states;
  std::vector<placement::Tensor> costs;
  costs.reserve(tensors.size());
  for (Tensor& tensor : tensors) {
    const bool is_trained = tensor.role == Role::kTrained;
    costs.push_back({std::move(tensor.name), state_only && !is_trained ? 0 : tensor.count,
                     tensor.type.bytes * (is_trained ? copies : 1)});
  }
  return costs;
}

std::string_view name_of(Strategy strategy) {
  constexpr auto kNames = std::to_array<std::string_view>({"balanced", "ddp", "fsdp"});
  return kNames.at(static_cast<size_t>(strategy));
}

std::vector<DeviceMemory> training_memory(std::span<const Tensor> tensors, const Training& training,
                                          std::span<const placement::Device> owners,
                                          const placement::Rules& rules) {
  const bool is_sharded = training.strategy == Strategy::kFsdp;
  DeviceMemory device;
  for (const Tensor& tensor : tensors) {
    const uint64_t bytes = bytes_on_one_of(is_sharded ? owners.size() : 1, tensor);
    device.weights += bytes;
    if (tensor.role == Role::kTrained) device.gradients += bytes;
  }
  // A single device needs no DDP.
  if (!is_sharded && !training.bucket_view && owners.size() > 1) device.buckets = device.gradients;
  device.optimizer_state = device.gradients * training.optimizer.states;

  std::vector<DeviceMemory> devices;
  devices.reserve(owners.size());
  for (const placement::Device& owner : owners) {
    device.rank = owner.rank;
    device.reserved = rules.reserved_on(owner.rank);
    device.capacity = owner.capacity;
    if (training.strategy == Strategy::kBalanced && training.optimizer.states > 0)
      device.optimizer_state = owner.owned;
    devices.push_back(device);
  }
  return devices;
}

const DeviceMemory& tightest(const std::vector<DeviceMemory>& devices) {
  return *std::ranges::max_element(devices, {}, &DeviceMemory::excess);
}

std::optional<bool> fits(const std::vector<DeviceMemory>& devices) {
  const DeviceMemory& device = tightest(devices);
  return device.capacity == 0 ? std::nullopt : std::optional(device.excess() <= 0);
}

}  // namespace gradkeel::model
