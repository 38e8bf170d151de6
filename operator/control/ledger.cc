#include "operator/control/ledger.h"

#include "common/text.h"

namespace gradkeel::control {

void Ledger::restore(const Holder& job, const Assignment& assignment) {
  const std::scoped_lock lock(mutex_);
  entries_[job.key] = {job.job_uid, assignment};
}

std::string Ledger::reserve(const api::TrainingJob& job, Assignment& assignment,
                            const std::function<std::vector<Holding>()>& in_use) {
  const std::string key = cat(job.name_space, '/', job.name);
  const std::scoped_lock lock(mutex_);
  if (const auto own = entries_.find(key); own != entries_.end() && own->second.job_uid == job.uid) {
    assignment = own->second.assignment;
    return "";
  }
  if (!assignment.named.empty()) {
    std::vector<Holding> holdings = in_use();
    for (const auto& [holder, entry] : entries_) {
      for (const auto& [worker, named] : entry.assignment.named)
        holdings.push_back({named, {holder, entry.job_uid}});
    }
    std::vector<WorkerGpus> wanted;
    wanted.reserve(assignment.named.size());
    for (const auto& [worker, named] : assignment.named) wanted.push_back(named);
    if (std::string holders = describe_holders(wanted, holdings, job); !holders.empty()) return holders;
  }
  assignment.reserved = true;
  entries_[key] = {job.uid, assignment};
  return "";
}

bool Ledger::release(const std::string& key, const std::string& kept_uid) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end() || found->second.job_uid == kept_uid) return false;
  entries_.erase(found);
  return true;
}

}  // namespace gradkeel::control
