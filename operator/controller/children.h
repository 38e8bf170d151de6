// Reads, creates, stops and deletes a job's Service, Secret, NetworkPolicy, claims and pods. Any reconcile
// thread may call it. One call handles a bounded batch of a large job's pods; their changes queue the job
// again. It never adopts an object that the job does not own.
#pragma once

#include <span>

#include "operator/controller/settings.h"
#include "operator/decide/decide.h"
#include "operator/kube/client.h"
#include "operator/kube/store.h"
#include "operator/kube/thread_pool.h"
#include "operator/render/added_resources.h"

namespace gradkeel::control {

class Children {
 public:
  Children(kube::Client& client, const Settings& settings, kube::Cache<Child>& services,
           kube::Cache<Pod>& pods, kube::Cache<Claim>& claims)
      : client_(client), settings_(settings), services_(services), pods_(pods), claims_(claims) {}

  void observe(const Json& job, Observed& observed) const;

  // Asks the API server only if a pod needs the Secret.
  SecretState look_for_secret(const render::ResolvedJob& resolved, const Observed& observed,
                              const Decision& decision);

  // Returns what the API server refused, if anything.
  std::optional<Refusal> create(const render::ResolvedJob& resolved, const Observed& observed,
                                const Decision& decision);

  // Whether the API server would create a pod of each entry of spec.workers. It creates none.
  bool would_accept_pods(const render::ResolvedJob& resolved);

  // Annotates the first member with the list. Returns what the API server refused, if anything.
  std::optional<std::string> give_members(const std::string& name_space, const Pod& pod,
                                          const MemberList& list);

  void stop_and_delete(const std::string& name_space, const Decision& decision);

 private:
  void create_workers(const render::ResolvedJob& resolved, std::span<const int> workers);
  void create_claim_templates(const render::ResolvedJob& resolved, std::span<const int> workers);
  void create_batch(const render::ResolvedJob& resolved, std::span<const int> workers,
                    const render::NamespaceRules& rules);
  void create_unread_pods(const render::ResolvedJob& resolved, std::span<const int> workers,
                          const render::NamespaceRules& rules);
  void create_claim(const render::ResolvedJob& resolved, int worker);
  void create_pod(const render::ResolvedJob& resolved, const Json& pod);
  render::NamespaceRules rules_of(const std::string& name_space);
  Json pod_of(const render::ResolvedJob& resolved, int worker, const render::NamespaceRules& rules) const;
  template <typename T>
  void create_owned(const kube::Resource& resource, const Json& object, kube::Cache<T>& cache,
                    std::string_view query = "");
  template <typename T>
  bool find_own(const kube::Resource& resource, const Json& object, kube::Cache<T>& cache);
  void stop(const std::string& name_space, const Pod& pod);
  void patch(const std::string& name_space, const Pod& pod, Json change);
  template <typename T>
  void remove(const kube::Resource& resource, const std::string& name_space, const T& child,
              kube::Cache<T>& cache);

  kube::Client& client_;
  const Settings& settings_;
  kube::Cache<Child>& services_;
  kube::Cache<Pod>& pods_;
  kube::Cache<Claim>& claims_;
  kube::ThreadPool pool_{47};  // the API server and etcd spend less on each request when many come together
};

}  // namespace gradkeel::control
