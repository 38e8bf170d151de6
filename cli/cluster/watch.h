// Reports the changes of some objects, for a command that follows one job. Unlike the operator's Watcher it
// keeps no cache, takes any selector, and gives up if it is refused. It blocks, so it needs its own thread.
#pragma once

#include <functional>
#include <set>
#include <stop_token>
#include <string>

#include "cli/cluster/connection.h"

namespace gradkeel::cluster {

struct WatchHandlers {
  std::function<void(const Json& object)> on_change;  // also for each object as it is at first
  std::function<void(const std::string& uid)> on_delete;
  std::function<void(const std::string& why)> on_outage;  // once for each; the watch goes on trying
};

// `target` lists the objects, and has a query. `known` are the UIDs of those that the caller has seen
// already. Returns once a stop is requested. Throws kube::ApiError if trying again cannot help.
void watch(const Connection& connection, const std::string& target, std::set<std::string> known,
           const WatchHandlers& handlers, const std::stop_token& stop);

// Whether a request failed for want of rights, or since what it names does not exist.
bool is_final_refusal(const std::exception& error);

}  // namespace gradkeel::cluster
