// The pods that no TrainingJob has made and that hold GPUs of the device plugin. A Watcher's thread fills it,
// and any thread may read it. It keeps nothing of other pods, so it stays small on a large cluster.
#pragma once

#include "operator/kube/store.h"
#include "operator/state/time.h"

namespace gradkeel::control {

struct ForeignPod {
  std::string key;
  std::string node;
  int gpus = 0;
  int priority = 0;
  std::optional<Time> deletion_deadline;

  bool operator==(const ForeignPod&) const = default;
};

class ForeignPods final : public kube::Store {
 public:
  explicit ForeignPods(const std::function<void()>& on_change);

  void put(const Json& object) override;
  void erase(const Json& object) override { cache_.erase(object); }
  void keep_only(const std::set<std::string>& keys, uint64_t list_version) override {
    cache_.keep_only(keys, list_version);
  }

  std::vector<ForeignPod> all() const { return cache_.with_prefix(""); }

 private:
  kube::Cache<ForeignPod> cache_;
};

}  // namespace gradkeel::control
