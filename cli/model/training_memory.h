// Works out what each device holds while a model is trained, apart from activations: weights, gradients and
// optimizer state. `gradkeel plan` calls these pure functions, and any thread may.
#pragma once

#include <span>
#include <vector>

#include "cli/model/tensor.h"
#include "common/placement/planner.h"

namespace gradkeel::model {

struct Optimizer {
  std::string_view name;
  uint64_t states = 0;  // tensors of the parameter's shape and type, as in torch.optim
};

// "sgd, momentum, …"
std::string optimizer_names();

// Throws InvalidInput, with the names that there are.
Optimizer optimizer_named(const std::string& name);

// What the planner places: the tensors with `states` state tensors for each trained one. With `state_only`,
// just that state, as BalancedOptimizer places it.
std::vector<placement::Tensor> costs_of(std::vector<Tensor> tensors, uint64_t states, bool state_only);

enum class Strategy : uint8_t {
  kBalanced,  // DistributedDataParallel with BalancedOptimizer
  kDdp,       // DistributedDataParallel with a plain optimizer
  kFsdp,      // fully_shard
};

std::string_view name_of(Strategy strategy);

struct Training {
  Optimizer optimizer;
  Strategy strategy = Strategy::kBalanced;
  bool bucket_view = false;  // DDP's gradient_as_bucket_view
};

struct DeviceMemory {
  int rank = 0;
  uint64_t weights = 0;  // with the buffers
  uint64_t gradients = 0;
  uint64_t buckets = 0;  // DDP's own copy of the gradients
  uint64_t optimizer_state = 0;
  uint64_t reserved = 0;
  uint64_t capacity = 0;  // 0 if it is unknown

  uint64_t total() const { return weights + gradients + buckets + optimizer_state + reserved; }
  int64_t excess() const { return static_cast<int64_t>(total()) - static_cast<int64_t>(capacity); }
};

// By rank. The tensors must have at most 1 EiB in all. `owners` are the devices of the plan for their state.
std::vector<DeviceMemory> training_memory(std::span<const Tensor> tensors, const Training& training,
                                          std::span<const placement::Device> owners,
                                          const placement::Rules& rules);

// The device with the least room, or without capacities the one that holds most. The first of equals.
const DeviceMemory& tightest(const std::vector<DeviceMemory>& devices);

// Nothing if the capacities are unknown.
std::optional<bool> fits(const std::vector<DeviceMemory>& devices);

}  // namespace gradkeel::model
