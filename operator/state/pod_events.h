// What the events of one pod say, as a kubelet, the cluster autoscaler, Karpenter and Kueue write them. The
// events are in the API server's order. Pure functions, for any thread.
#pragma once

#include <vector>

#include "operator/state/child.h"

namespace gradkeel::control {

// By default, both autoscalers give up on a node that has not joined after this time.
inline constexpr Seconds kLongestNodeProvisioning{15 * 60};

// For a pod that has a node: the obstacle in the last event that tells how its start is going.
std::optional<Obstacle> start_obstacle_in_events(const std::vector<Json>& events);

// For a pod without a node: set if an autoscaler's last word is that it is providing one.
std::optional<Obstacle> new_node_in_events(const std::vector<Json>& events, Time now);

// Kueue's message, if it has stopped the pod because its workload was deactivated.
std::optional<std::string> deactivation_in_events(const std::vector<Json>& events);

}  // namespace gradkeel::control
