#include "operator/admission/gpu_holders.h"

#include <algorithm>
#include <set>

#include "common/text/text.h"

namespace gradkeel::control {
namespace {

constexpr size_t kMaxHolders = 16;

bool is_wanted(const std::vector<WorkerGpus>& wanted, const std::string& node, const Gpu& gpu) {
  return std::ranges::any_of(wanted, [&](const WorkerGpus& each) {
    return (each.node.empty() || each.node == node) &&
           (each.gpus.empty() || std::ranges::any_of(each.gpus, [&](const Gpu& one) { return one.is(gpu); }));
  });
}

}  // namespace

std::string namespace_of(const Holder& holder) { return holder.key.substr(0, holder.key.find('/')); }

std::string name_for(const Holder& holder, const std::string& name_space) {
  const bool is_claim = holder.job_uid.empty() && !holder.is_pod;
  const char* kind = holder.is_pod ? "pod" : "job";
  if (namespace_of(holder) != name_space)
    return cat("a ", is_claim ? "claim" : kind, " in another namespace");
  return cat(is_claim ? "ResourceClaim" : kind, ' ', holder.key.substr(name_space.size() + 1));
}

Holding holding_of(const Claim& claim, const Cluster& cluster) {
  Holding holding{{}, {claim.owner_uid.empty() ? claim.key : claim.owner_key, claim.owner_uid}};
  if (!claim.devices.empty()) holding.node = cluster.node_of_pool(claim.pool);
  if (holding.node.empty()) return holding;
  for (const ListedGpu& gpu : cluster.inventory().at(holding.node).listed) {
    if (claim.devices.contains(gpu.device)) holding.gpus.push_back({gpu.index, gpu.uuid});
  }
  return holding;
}

GpuConflicts find_conflicts(const std::vector<WorkerGpus>& wanted, const std::vector<Holding>& holdings,
                            const std::string& job_uid) {
  GpuConflicts conflicts;
  for (const Holding& holding : holdings) {
    if (holding.holder.job_uid == job_uid) continue;
    std::vector<Gpu> gpus;
    for (const Gpu& gpu : holding.gpus) {
      if (is_wanted(wanted, holding.node, gpu)) gpus.push_back(gpu);
    }
    // No named GPU is like one of which nothing is known.
    const int unnamed = is_wanted(wanted, holding.node, Gpu()) ? holding.unnamed : 0;
    if (!gpus.empty() || unnamed > 0)
      conflicts.push_back({{holding.node, std::move(gpus)}, holding.holder, unnamed});
  }
  return conflicts;
}

std::string describe_conflicts(const GpuConflicts& conflicts, const std::string& name_space) {
  // By node and holder. A reservation and its claim or pod are the same holding, seen twice.
  std::map<std::pair<std::string, std::string>, std::set<std::pair<std::optional<int>, std::string>>> taken;
  std::map<std::pair<std::string, std::string>, size_t> unnamed;
  for (const Holding& holding : conflicts) {
    const std::pair where(holding.node, name_for(holding.holder, name_space));
    auto& gpus = taken[where];
    for (const Gpu& gpu : holding.gpus) gpus.emplace(gpu.index, gpu.name());
    unnamed[where] += holding.unnamed;
  }
  std::vector<std::string> sentences;
  for (const auto& [where, gpus] : taken) {
    if (sentences.size() == kMaxHolders) {
      sentences.emplace_back("and more");
      break;
    }
    std::vector<std::string> names;
    for (const auto& [index, name] : gpus) names.push_back(name);
    const size_t count = names.size() + unnamed[where];
    const char* noun = count == 1 ? "GPU" : "GPUs";
    sentences.push_back(cat(count > names.size() ? cat(count, ' ', noun) : cat(noun, ' ', join(names, ", ")),
                            " of ", where.first, count == 1 ? " is" : " are", " held by ", where.second));
  }
  return join(sentences, "; ");
}

}  // namespace gradkeel::control
