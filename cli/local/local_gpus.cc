#include "cli/local/local_gpus.h"

#include "cli/local/cuda_devices.h"
#include "cli/local/gpu_claims.h"
#include "cli/local/gpu_queue.h"
#include "common/error/error.h"
#include "common/gpu/inventory.h"
#include "common/gpu/needs.h"
#include "common/gpu/nvml.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

gpu::Inventory read_within_boundary() {
  gpu::Inventory inventory = gpu::read_inventory(gpu::Nvml());
  gpu::apply_boundary(inventory, current_environment(), uuids_seen_by_cuda);
  return inventory;
}

void add_runs(gpu::Inventory& inventory) {
  for (gpu::Card& card : inventory.cards) card.runs = runs_on(card.device.uuid);
}

struct WantedGpus {
  std::vector<int> workers;
  std::vector<gpu::Request> requests;  // of each of those
};

WantedGpus wanted_by(const LocalJob& job, int only_worker) {
  if (only_worker < 0 && job.gpu_nodes.size() > 1) {
    throw InvalidInput(cat("the job names GPUs on several nodes (", join(job.gpu_nodes, ", "),
                           "); on each, run its worker with --worker N --master HOST"));
  }
  WantedGpus wanted;
  for (const auto& [worker, request] : job.gpu_requests) {
    if (only_worker >= 0 && worker != only_worker) continue;
    wanted.workers.push_back(worker);
    wanted.requests.push_back(request);
  }
  return wanted;
}

ClaimedGpus claim_choice(const WantedGpus& wanted, const gpu::Choice& choice) {
  ClaimedGpus claimed{.warnings = choice.warnings};
  for (size_t i = 0; i < wanted.workers.size(); ++i) {
    claimed.by_worker[wanted.workers[i]] = choice.gpus[i];
    for (const gpu::Device& device : choice.gpus[i]) claimed.claims.push_back(claim(device.uuid));
  }
  return claimed;
}

// It takes no lock, so a run that is suspended while it waits holds none.
bool is_surely_too_soon(gpu::Inventory inventory, const gpu::Needs& needs, const QueuePlace& place) {
  const std::set<std::string> claimed = claimed_uuids();
  for (gpu::Card& card : inventory.cards) card.runs.resize(claimed.count(card.device.uuid));
  add_runs_ahead(inventory, place);
  return !gpu::why_not_yet(inventory, needs).empty();
}

}  // namespace

gpu::Inventory list_gpus() {
  gpu::Inventory inventory = read_within_boundary();
  add_runs(inventory);
  return inventory;
}

std::vector<gpu::Device> ClaimedGpus::of(int worker) const {
  const auto found = by_worker.find(worker);
  return found == by_worker.end() ? std::vector<gpu::Device>() : found->second;
}

ClaimedGpus claim_gpus(const LocalJob& job, int only_worker) {
  const WantedGpus wanted = wanted_by(job, only_worker);
  if (wanted.requests.empty()) return {};

  // The driver may be slow, so it is asked before taking the lock, for which other runs wait.
  gpu::Inventory inventory = read_within_boundary();
  const Fd lock = lock_gpu_choice();
  add_runs(inventory);
  add_runs_ahead(inventory, {});
  return claim_choice(wanted, gpu::choose(inventory, wanted.requests));
}

ClaimedGpus wait_for_gpus(const LocalJob& job, int only_worker,
                          const std::function<void(const std::string&)>& pause) {
  const WantedGpus wanted = wanted_by(job, only_worker);
  if (wanted.requests.empty()) return {.warnings = {"--wait has no effect, since CPU ranks need no GPU"}};

  const gpu::Inventory first = read_within_boundary();
  const gpu::Needs needs = gpu::find_needs(first, wanted.requests);
  const QueuePlace place = [&] {
    const Fd lock = lock_gpu_choice();
    return join_gpu_queue(needs.usable);
  }();
  const gpu::Nvml nvml;
  std::string obstacles;
  for (;; pause(obstacles)) {
    gpu::Inventory inventory = gpu::read_inventory(nvml);
    inventory.boundary = first.boundary;
    for (gpu::Card& card : inventory.cards)
      card.allowed = std::ranges::count(needs.usable, card.device.uuid) > 0;
    if (!obstacles.empty() && is_surely_too_soon(inventory, needs, place)) continue;
    const Fd lock = lock_gpu_choice();
    add_runs(inventory);
    add_runs_ahead(inventory, place);
    obstacles = gpu::why_not_yet(inventory, needs);
    if (obstacles.empty()) return claim_choice(wanted, gpu::choose(inventory, wanted.requests));
  }
}

}  // namespace gradkeel::cli
