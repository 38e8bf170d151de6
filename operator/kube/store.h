// The operator's cache of one resource's objects. A Watcher's thread fills it, and reconcile threads read it
// and add the results of their writes; any thread may call it. An object never goes back to an older version.
#pragma once

#include <algorithm>
#include <concepts>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/os/clock.h"
#include "common/yaml/json.h"

namespace gradkeel::kube {

// "namespace/name"
std::string key_of(const Json& object);

// The API server's versions are revisions of its database, which only grow.
uint64_t version_of(const Json& object);

// What a watcher fills.
class Store {
 public:
  virtual ~Store() = default;

  virtual void put(const Json& object) = 0;
  virtual void erase(const Json& object) = 0;

  // Called after a whole list has been put. Erases the objects that are not in it, unless they are newer than
  // it.
  virtual void keep_only(const std::set<std::string>& keys, uint64_t list_version) = 0;
};

// Keeps a summary, of type T, of each object.
template <typename T>
class Cache final : public Store {
 public:
  // `on_change` gets each new value, and the last value of an erased object. It runs under the cache's lock,
  // so it must not call this cache.
  Cache(std::function<T(const Json&)> summarize, std::function<void(const T&)> on_change)
      : summarize_(std::move(summarize)), on_change_(std::move(on_change)) {}

  void put(const Json& object) override {
    const std::scoped_lock lock(mutex_);
    watched_ = std::max(watched_, version_of(object));
    store(object);
    watch_advanced_.notify_all();
  }

  // Until the watch has brought an object of this version or a later one.
  void wait_for_watch(uint64_t version, Deadline deadline) const {
    std::unique_lock lock(mutex_);
    watch_advanced_.wait_until(lock, deadline, [&] { return watched_ >= version; });
  }

  // Takes the answer to a write, so that the writer reads it back without waiting for the watch.
  void put_written(const Json& object) {
    const std::scoped_lock lock(mutex_);
    // Otherwise the watch has passed it, and may have seen it deleted since.
    if (version_of(object) > watched_) store(object);
  }

  void erase(const Json& object) override {
    const std::scoped_lock lock(mutex_);
    watched_ = std::max(watched_, version_of(object));
    const auto found = entries_.find(key_of(object));
    if (found != entries_.end() && found->second.version <= version_of(object))
      on_change_(entries_.extract(found).mapped().value);
  }

  void keep_only(const std::set<std::string>& keys, uint64_t list_version) override {
    const std::scoped_lock lock(mutex_);
    watched_ = list_version;
    std::erase_if(entries_, [&](const auto& entry) {
      const bool deleted = !keys.contains(entry.first) && entry.second.version <= list_version;
      if (deleted) on_change_(entry.second.value);
      return deleted;
    });
  }

  std::optional<T> find(const std::string& key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return std::nullopt;
    return found->second.value;
  }

  std::vector<T> with_prefix(const std::string& prefix) const {
    std::vector<T> values;
    for_each(prefix, [&](const T& value) { values.push_back(value); });
    return values;
  }

  // Copies nothing. `visit` runs under the cache's lock, so it must not call this cache.
  void for_each(const std::string& prefix, const auto& visit) const {
    const std::scoped_lock lock(mutex_);
    for (auto entry = entries_.lower_bound(prefix);
         entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
      visit(entry->second.value);
    }
  }

 private:
  struct Entry {
    T value{};
    uint64_t version = 0;
  };

  void store(const Json& object) {
    Entry& entry = entries_[key_of(object)];
    if (entry.version >= version_of(object)) return;
    const Entry before = std::exchange(entry, {summarize_(object), version_of(object)});
    if constexpr (std::equality_comparable<T>) {
      if (before.version != 0 && before.value == entry.value) return;
    }
    on_change_(entry.value);
  }

  const std::function<T(const Json&)> summarize_;
  const std::function<void(const T&)> on_change_;
  mutable std::mutex mutex_;
  mutable std::condition_variable watch_advanced_;
  std::map<std::string, Entry> entries_;
  uint64_t watched_ = 0;
};

}  // namespace gradkeel::kube
