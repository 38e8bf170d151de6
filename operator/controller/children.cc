#include "operator/controller/children.h"

#include <nlohmann/json.hpp>

#include "common/crypto/crypto.h"
#include "common/text/text.h"
#include "operator/controller/gpu_allocator.h"
#include "operator/render/access.h"
#include "operator/render/kueue.h"

namespace gradkeel::control {
namespace {

using ApiErrorKind = kube::ApiError::Kind;

constexpr kube::Resource kNetworkPolicies{"/apis/networking.k8s.io/v1", "networkpolicies"};
constexpr kube::Resource kClaimTemplates{"/apis/resource.k8s.io/v1", "resourceclaimtemplates"};
constexpr int kForbidden = 403;
constexpr size_t kPodsPerReconcile = 512;
constexpr size_t kMostPodsReadBack = 16;  // of one entry in one batch: more are left to the watch
constexpr auto kLongestWatchDelay = 1s;

size_t batch_size(const auto& list) { return std::min(list.size(), kPodsPerReconcile); }

// For objects that the operator has no right to read back, and so cannot check the owner of.
void create_unread(kube::Client& client, const kube::Resource& resource, const Json& object) {
  try {
    client.create(resource.path(text_at(object, {"metadata", "namespace"})), object);
  } catch (const kube::ApiError& error) {
    if (error.kind != ApiErrorKind::kAlreadyExists) throw;
  }
}

// Tells without the right to read: a dry run succeeds only if the object is absent. Unlike a real request, it
// is not charged to a quota. Empty if a quota that is used up, or a webhook, answers before it is looked for.
std::optional<bool> exists(kube::Client& client, const kube::Resource& resource, const Json& object) {
  try {
    client.create(resource.path(text_at(object, {"metadata", "namespace"})) + "?dryRun=All", object);
    return false;
  } catch (const kube::ApiError& error) {
    return error.kind == ApiErrorKind::kAlreadyExists ? std::optional(true) : std::nullopt;
  }
}

// A quota's refusal has no reason or details of its own. It lists the resources that are exceeded.
Refusal refusal_of(const kube::ApiError& error) {
  const std::string_view text = error.what();
  const bool by_quota = error.code == kForbidden && text.find("exceeded quota: ") != std::string_view::npos;
  return {error.kind == ApiErrorKind::kInvalid, error.what(), by_quota,
          by_quota && text.find("count/pods=") != std::string_view::npos};
}

bool has_present_pods(const render::ResolvedJob& resolved, const Observed& observed) {
  return std::ranges::any_of(by_worker(resolved, observed.pods),
                             [](const Pod* pod) { return pod != nullptr; });
}

bool has_never_had_pods(const Observed& observed) {
  const Status& status = observed.status;
  return !observed.has_service && observed.pods.empty() && status.attempt == 0 && status.secret_serial == 0 &&
         (!status.in_place || status.in_place->last_serial <= 0);
}

}  // namespace

void Children::observe(const Json& job, Observed& observed) const {
  const std::string name_space = text_at(job, {"metadata", "namespace"});
  const std::string uid = text_at(job, {"metadata", "uid"});
  const std::string base =
      cat(name_space, '/', render::Names(text_at(job, {"metadata", "name"}), name_space, uid).base());
  const auto foreign = [&](const Child& child) { return child.owner_uid != uid; };
  observed.has_service = !foreign(services_.find(base).value_or(Child{}));
  observed.pods = pods_.with_prefix(base);
  std::erase_if(observed.pods, foreign);
  observed.claims = claims_.with_prefix(base);
  std::erase_if(observed.claims, foreign);
}

SecretState Children::look_for_secret(const render::ResolvedJob& resolved, const Observed& observed,
                                      const Decision& decision) {
  if (has_never_had_pods(observed)) return SecretState::kUnknown;  // it is about to be made
  const std::string missing = cat("secret \"", resolved.secret_name(), "\" not found");
  const bool is_needed = !decision.create_pods.empty() ||
                         (decision.create_service && !has_present_pods(resolved, observed)) ||
                         std::ranges::any_of(observed.pods, [&](const Pod& pod) {
                           return !pod.ended && !pod.deletion_deadline && pod.obstacle &&
                                  pod.obstacle->message.ends_with(missing);
                         });
  if (!is_needed) return SecretState::kUnknown;
  const std::optional<bool> found = exists(client_, kube::kSecrets, render::secret(resolved, "unused"));
  return !found ? SecretState::kUnknown : *found ? SecretState::kPresent : SecretState::kDeleted;
}

std::optional<Refusal> Children::create(const render::ResolvedJob& resolved, const Observed& observed,
                                        const Decision& decision) {
  try {
    if (decision.create_next_secret) {
      render::ResolvedJob next = resolved;
      next.secret_serial = decision.status.secret_serial;
      create_unread(client_, kube::kSecrets, render::secret(next, crypto::new_secret()));
    }
    if (decision.create_service && observed.secret == SecretState::kUnknown &&
        !has_present_pods(resolved, observed))
      create_unread(client_, kube::kSecrets, render::secret(resolved, crypto::new_secret()));
    if (decision.create_service || !decision.create_pods.empty()) {
      // Network plugins cannot tell a pod on the host's network from its node.
      if (!settings_.metrics_peers.is_null() && !resolved.job.host_network()) {
        const Json policy = render::network_policy(resolved, settings_.metrics_peers);
        if (decision.create_service || !exists(client_, kNetworkPolicies, policy).value_or(true))
          create_unread(client_, kNetworkPolicies, policy);
      }
    }
    if (decision.create_service) create_owned(kube::kServices, render::service(resolved), services_);
    create_claim_templates(resolved, decision.create_pods);
    create_workers(resolved, decision.create_pods);
    return std::nullopt;
  } catch (const kube::ApiError& error) {
    return refusal_of(error);
  } catch (const Json::exception& error) {
    return Refusal{true,
                   cat("spec.template: a field is not of the type that a pod has there: ", error.what())};
  }
}

// The first refusal ends the batch, since the rest would be refused alike. But a job that can change its size
// may go on without one entry's pods, so then the next entry's are still tried.
void Children::create_workers(const render::ResolvedJob& resolved, std::span<const int> workers) {
  const auto entry_of = [&](int worker) { return resolved.layout.workers[worker].entry; };
  const bool is_elastic = std::ranges::any_of(
      resolved.job.workers, [](const api::Worker& entry) { return entry.min_replicas.has_value(); });
  if (workers.empty()) return;
  const render::NamespaceRules rules = rules_of(resolved.job.name_space);
  std::exception_ptr refused;
  for (size_t left = kPodsPerReconcile; left > 0 && !workers.empty();) {
    const size_t alike =
        is_elastic ? std::ranges::upper_bound(workers, entry_of(workers[0]), {}, entry_of) - workers.begin()
                   : workers.size();
    const size_t batch = std::min(alike, left);
    try {
      create_batch(resolved, workers.first(batch), rules);
      left -= batch;
    } catch (const kube::ApiError&) {
      if (!refused) refused = std::current_exception();
      --left;
    }
    workers = workers.subspan(alike);
  }
  if (refused) std::rethrow_exception(refused);
}

// The pods of one entry have the same fields. So once the API server has checked the first of a large entry,
// the others take the way that costs it least.
void Children::create_batch(const render::ResolvedJob& resolved, std::span<const int> workers,
                            const render::NamespaceRules& rules) {
  const auto entry_of = [&](int worker) { return resolved.layout.workers[worker].entry; };
  std::vector<int> read_back;
  std::vector<int> unread;
  while (!workers.empty()) {
    const size_t alike =
        std::ranges::upper_bound(workers, entry_of(workers[0]), {}, entry_of) - workers.begin();
    for (size_t index = 0; index < alike; ++index)
      (index == 0 || alike <= kMostPodsReadBack ? read_back : unread).push_back(workers[index]);
    workers = workers.subspan(alike);
  }
  pool_.for_each(read_back.size(), [&](size_t index) {
    create_claim(resolved, read_back[index]);
    create_pod(resolved, pod_of(resolved, read_back[index], rules));
  });
  if (!unread.empty()) create_unread_pods(resolved, unread, rules);
}

// The next decision must know of every pod that was made, also if a later one was refused. The watch brings
// them, and only those that it is late with are asked for.
void Children::create_unread_pods(const render::ResolvedJob& resolved, std::span<const int> workers,
                                  const render::NamespaceRules& rules) {
  std::vector<uint64_t> versions(workers.size());
  std::exception_ptr refused;
  try {
    pool_.for_each(workers.size(), [&](size_t index) {
      create_claim(resolved, workers[index]);
      const Json pod = pod_of(resolved, workers[index], rules);
      try {
        versions[index] = client_.create_pod_unread(pod);
      } catch (const kube::ApiError& error) {
        if (error.kind != ApiErrorKind::kAlreadyExists || !find_own(kube::kPods, pod, pods_)) throw;
      }
    });
  } catch (const Error&) {
    refused = std::current_exception();
  }
  pods_.wait_for_watch(std::ranges::max(versions), Clock::now() + kLongestWatchDelay);
  const std::string& name_space = resolved.job.name_space;
  std::vector<std::string> late;
  for (size_t index = 0; index < workers.size(); ++index) {
    std::string name = resolved.pod_name(workers[index]);
    if (versions[index] > 0 && !pods_.find(cat(name_space, '/', name))) late.push_back(std::move(name));
  }
  pool_.for_each(late.size(), [&](size_t index) {
    try {
      pods_.put_written(client_.get(kube::kPods.path(name_space, late[index])));
    } catch (const kube::ApiError& error) {
      if (error.kind != ApiErrorKind::kNotFound) throw;
    }
  });
  if (refused) std::rethrow_exception(refused);
}

// Kubernetes makes each pod's claim from one of these, and deletes the claim when the pod ends.
void Children::create_claim_templates(const render::ResolvedJob& resolved, std::span<const int> workers) {
  if (!render::is_queued_by_kueue(resolved.job)) return;
  std::set<int> entries;
  for (const int worker : workers) {
    if (resolved.allocation_of(worker) != GpuAllocation::kDra ||
        !entries.insert(resolved.layout.workers[worker].entry).second)
      continue;
    create_unread(client_, kClaimTemplates, render::claim(resolved, worker));
  }
}

// Read afresh, since a pod that misses a new LimitRange may be refused as invalid, which is final.
render::NamespaceRules Children::rules_of(const std::string& name_space) {
  const auto items = [&](std::string_view plural) {
    return at(client_.get(kube::Resource{"/api/v1", plural}.path(name_space)), {"items"});
  };
  return render::read_namespace_rules(items("limitranges"), items("resourcequotas"));
}

Json Children::pod_of(const render::ResolvedJob& resolved, int worker,
                      const render::NamespaceRules& rules) const {
  Json pod = render::pod(resolved, worker, settings_.sidecar_defaults);
  render::add_pull_secrets(pod, settings_.pull_secrets);
  render::fit_resources(resolved, worker, rules, pod);
  return pod;
}

bool Children::would_accept_pods(const render::ResolvedJob& resolved) try {
  const render::NamespaceRules rules = rules_of(resolved.job.name_space);
  for (int worker = 0; const api::Worker& entry : resolved.job.workers) {
    Json pod = pod_of(resolved, worker, rules);
    // The pod may exist, and in place it may have no name yet.
    pod["metadata"].erase("name");
    pod["metadata"]["generateName"] = resolved.names.base() + '-';
    pod["metadata"]["labels"][render::kNodeRankLabel] = cat(worker);
    pod["spec"].erase("hostname");
    client_.create(kube::kPods.path(resolved.job.name_space) + "?dryRun=All&fieldValidation=Strict", pod);
    worker += entry.replicas;
  }
  return true;
} catch (const kube::ApiError&) {
  return false;
} catch (const Json::exception&) {
  return false;
}

void Children::create_claim(const render::ResolvedJob& resolved, int worker) {
  if (resolved.allocation_of(worker) == GpuAllocation::kDra && !render::is_queued_by_kueue(resolved.job)) {
    const Json claim = render::claim(resolved, worker);
    if (claims_.find(kube::key_of(claim)).value_or(Claim{}).owner_uid != resolved.job.uid)
      create_owned(kClaims, claim, claims_);
  }
}

void Children::create_pod(const render::ResolvedJob& resolved, const Json& pod) {
  // Only the API server knows which fields its version of Kubernetes has.
  create_owned(kube::kPods, pod, pods_, resolved.refuses_unknown_fields ? "?fieldValidation=Strict" : "");
}

template <typename T>
void Children::create_owned(const kube::Resource& resource, const Json& object, kube::Cache<T>& cache,
                            std::string_view query) {
  const std::string name_space = text_at(object, {"metadata", "namespace"});
  try {
    cache.put_written(client_.create(cat(resource.path(name_space), query), object));
  } catch (const kube::ApiError& error) {
    if (error.kind != ApiErrorKind::kAlreadyExists || !find_own(resource, object, cache)) throw;
  }
}

// An object that has this one's name is the job's if the answer to an earlier request was lost, and is then
// put in the cache. Anything else is never adopted.
template <typename T>
bool Children::find_own(const kube::Resource& resource, const Json& object, kube::Cache<T>& cache) {
  const Json existing = client_.get(
      resource.path(text_at(object, {"metadata", "namespace"}), text_at(object, {"metadata", "name"})));
  if (summarize_child(existing).owner_uid != summarize_child(object).owner_uid) return false;
  cache.put_written(existing);
  return true;
}

void Children::stop_and_delete(const std::string& name_space, const Decision& decision) {
  pool_.for_each(batch_size(decision.delete_pods),
                 [&](size_t index) { remove(kube::kPods, name_space, decision.delete_pods[index], pods_); });
  pool_.for_each(batch_size(decision.delete_claims),
                 [&](size_t index) { remove(kClaims, name_space, decision.delete_claims[index], claims_); });
  pool_.for_each(batch_size(decision.ungate_pods), [&](size_t index) {
    patch(name_space, decision.ungate_pods[index], {{"spec", {{"schedulingGates", nullptr}}}});
  });
  // Last, since a policy that forbids changing pods would otherwise keep the rest from being done.
  pool_.for_each(batch_size(decision.stop_pods),
                 [&](size_t index) { stop(name_space, decision.stop_pods[index]); });
  pool_.for_each(batch_size(decision.announce_exits), [&](size_t index) {
    const Pod& pod = decision.announce_exits[index];
    patch(
        name_space, pod,
        {{"metadata", {{"annotations", {{render::kExitCodeAnnotation, cat(*pod.exit_code_to_announce)}}}}}});
  });
}

std::optional<std::string> Children::give_members(const std::string& name_space, const Pod& pod,
                                                  const MemberList& list) try {
  patch(name_space, pod,
        {{"metadata", {{"annotations", {{render::kMembersAnnotation, to_document(list)}}}}}});
  return std::nullopt;
} catch (const kube::ApiError& error) {
  return error.what();
}

void Children::stop(const std::string& name_space, const Pod& pod) {
  patch(name_space, pod, {{"spec", {{"activeDeadlineSeconds", kStopDeadline}}}});
}

// With the UID, another pod of that name is never changed.
void Children::patch(const std::string& name_space, const Pod& pod, Json change) {
  change["metadata"]["uid"] = pod.uid;
  try {
    pods_.put_written(client_.merge_patch(kube::kPods.path(name_space, pod.name), change));
  } catch (const kube::ApiError& error) {
    if (error.kind != ApiErrorKind::kNotFound) throw;
  }
}

template <typename T>
void Children::remove(const kube::Resource& resource, const std::string& name_space, const T& child,
                      kube::Cache<T>& cache) {
  try {
    const Json answer =
        client_.remove(resource.path(name_space, child.name), {{"preconditions", {{"uid", child.uid}}}});
    if (text_at(answer, {"metadata", "uid"}) == child.uid) cache.put_written(answer);
  } catch (const kube::ApiError& error) {
    if (error.kind != ApiErrorKind::kNotFound) throw;
  }
}

}  // namespace gradkeel::control
