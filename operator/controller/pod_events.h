// Finds out what only a pod's events tell: that a volume cannot be mounted, that an image is being pulled,
// that an autoscaler is adding a node, or why Kueue deleted a pod that has gone. It reads them for a few pods
// of a job, at growing intervals, on the caller's thread. Any reconcile thread may call it, but only one at a
// time for a given job.
#pragma once

#include <map>
#include <mutex>

#include "operator/decide/decide.h"
#include "operator/kube/client.h"

namespace gradkeel::control {

class PodEvents {
 public:
  explicit PodEvents(kube::Client& client) : client_(client) {}

  // Sets the obstacles of pods that the job waits for. Returns when to call again.
  std::optional<Time> find_obstacles(const std::string& key, const render::ResolvedJob& resolved,
                                     Observed& observed);

  // Sets observed.deactivation, for pods that went before the operator could read their conditions.
  void find_deactivation(const render::ResolvedJob& resolved, Observed& observed);

  void forget(const std::string& key);

 private:
  struct Lookup {
    Time last;  // the last reading
    Time next;
    Seconds pause{};
    std::optional<Obstacle> obstacle;
  };

  std::vector<Json> read(const std::string& name_space, const std::string& selector);
  void refresh(const std::string& name_space, const Pod& pod, Time now, Lookup& lookup);

  kube::Client& client_;
  std::mutex mutex_;
  std::map<std::string, std::map<std::string, Lookup>> lookups_;  // by the job's key and the pod's UID
};

}  // namespace gradkeel::control
