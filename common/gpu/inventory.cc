#include "common/gpu/inventory.h"

#include <algorithm>
#include <set>

#include "common/error/error.h"
#include "common/gpu/names.h"
#include "common/gpu/nvml.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::gpu {
namespace {

std::string value_of(const Environment& environment, const char* name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

// Slurm gives the node's indices, even where its cgroup hides the other GPUs.
std::set<int> slurm_indices(const Environment& environment, const char* variable) {
  const std::string text = value_of(environment, variable);
  std::set<int> indices;
  if (text.empty()) return indices;
  for (const std::string& name : parse_names(text, variable)) {
    if (!index_in(name)) throw InvalidInput(cat(variable, ": must hold indices, not ", name));
    indices.insert(*index_in(name));
  }
  return indices;
}

// Returns the allocation as Slurm wrote it, or nothing outside one.
std::string apply_slurm(std::vector<Card>& cards, const Environment& environment) {
  const std::set<int> step = slurm_indices(environment, "SLURM_STEP_GPUS");
  const std::set<int> job = slurm_indices(environment, "SLURM_JOB_GPUS");
  const std::set<int>& granted = step.empty() ? job : step;
  if (granted.empty()) return "";
  // A cgroup shows only the step's or the job's GPUs, which NVML then numbers from 0.
  if (cards.size() > granted.size()) {
    const bool confined_to_job = cards.size() == job.size() && std::ranges::includes(job, granted);
    auto on_node = job.begin();
    for (Card& card : cards)
      card.allowed = granted.contains(confined_to_job ? *on_node++ : card.device.index);
  }
  return value_of(environment, step.empty() ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS");
}

}  // namespace

std::vector<Device> Inventory::devices() const {
  std::vector<Device> all;
  all.reserve(cards.size());
  for (const Card& card : cards) all.push_back(card.device);
  return all;
}

Inventory read_inventory(const Nvml& nvml) {
  Inventory inventory;
  std::vector<Card>& cards = inventory.cards;
  for (const Device& device : nvml.devices()) {
    Card& card = cards.emplace_back(device);
    if (!device.fault.empty()) continue;
    try {
      card.memory = nvml.memory(device);
      card.processes = nvml.processes(device);
    } catch (const Error& error) {
      card.device.fault = cat("does not answer (", error.what(), ')');
    }
  }
  for (size_t from = 0; from < cards.size(); ++from) {
    cards[from].paths.resize(cards.size());
    for (size_t to = 0; to < from; ++to) {
      if (cards[from].device.fault.empty() && cards[to].device.fault.empty())
        cards[from].paths[to] = cards[to].paths[from] = nvml.path(cards[from].device, cards[to].device);
    }
  }
  return inventory;
}

std::string why_busy(const Card& card) {
  if (!card.runs.empty()) {
    const Run& run = card.runs.front();
    return cat(run.is_waiting ? "is kept for a gradkeel run that waits" : "is in use by another gradkeel run",
               run.pid == 0 ? "" : cat(" (process ", run.pid, " of ", run.user, ')'));
  }
  const std::string used = describe_bytes(card.memory.used, 1);
  if (!card.processes.empty())
    return cat("is in use by process ", card.processes.front().pid, " (", used, ')');
  // Processes in other containers may go unlisted. A display takes a little memory, and does no harm.
  const uint64_t harmless = std::min(uint64_t{1} << 30, card.memory.total / 10);
  return card.memory.used > harmless ? cat("has ", used, " in use") : "";
}

std::string why_not_idle(const Inventory& inventory, const Card& card) {
  if (!card.device.fault.empty()) return card.device.fault;
  return card.allowed ? why_busy(card) : "is outside " + inventory.boundary;
}

void apply_boundary(Inventory& inventory, const Environment& environment,
                    const std::function<std::vector<std::string>()>& seen_by_cuda) {
  const std::string allocation = apply_slurm(inventory.cards, environment);
  if (!allocation.empty()) inventory.boundary = cat("the Slurm allocation (the node's ", allocation, ')');

  const auto variable = environment.find("CUDA_VISIBLE_DEVICES");
  if (variable == environment.end()) return;
  const std::string& text = variable->second;
  // If it equals the allocation, Slurm set it and meant nvidia-smi's indices, which are applied above.
  if (!allocation.empty() && text == allocation) return;
  const std::vector<std::string> seen = text.empty() ? std::vector<std::string>() : seen_by_cuda();
  for (Card& card : inventory.cards) {
    if (std::ranges::none_of(seen, [&](const auto& uuid) { return is_same_uuid(uuid, card.device.uuid); }))
      card.allowed = false;
  }
  inventory.boundary += cat(allocation.empty() ? "" : " with ",
                            text.empty() ? "an empty CUDA_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES=" + text);
}

}  // namespace gradkeel::gpu
