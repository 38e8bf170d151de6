// Keeps a store in step with one resource, in one namespace or in all. It calls the store from a thread of
// its own, and any thread may call its accessors. It has two states: without a resource version it lists, and
// with one it watches from there. It retries until it is destroyed.
#pragma once

#include <atomic>
#include <thread>

#include "operator/kube/client.h"
#include "operator/kube/store.h"

namespace gradkeel::kube {

// Cuts the first managedFields, which is the metadata's, out of compact JSON. Nothing here reads it, and it
// is half of a pod's text.
std::string without_managed_fields(std::string_view text);

class Watcher {
 public:
  Watcher(Client& client, const Resource& resource, const std::string& label_selector, Store& store,
          const std::string& name_space = "");

  // Whether the store has held a whole list.
  bool synced() const { return synced_; }

  // A sequence counter, which rises as a list begins and as it ends. While it is odd, the store may still
  // hold deleted objects.
  uint64_t list_sequence() const { return list_sequence_; }

 private:
  void run(const std::stop_token& stop);
  void list();
  void watch(const std::stop_token& stop);
  void take_event(const Json& event);

  Client& client_;
  const Resource resource_;
  const std::string target_;
  Store& store_;
  std::string version_;
  std::atomic<bool> synced_ = false;
  std::atomic<uint64_t> list_sequence_ = 0;
  std::jthread thread_;
};

}  // namespace gradkeel::kube
