#include "operator/state/pod_events.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "operator/state/pod_json.h"

namespace gradkeel::control {
namespace {

// The scheduler's and the autoscalers', and the kubelet's warnings that stop nothing.
constexpr std::array<std::string_view, 8> kNotAboutTheStart{
    "FailedScheduling", "Scheduled",        "TriggeredScaleUp",  "NotTriggerScaleUp",
    "Nominated",        "DNSConfigForming", "MissingClusterDNS", "FailedToRetrieveImagePullSecret"};

// The older API for events sets only the last of these, and the newer only the others.
Time time_of_event(const Json& event) {
  return std::max({time_at(event, {"series", "lastObservedTime"}), time_at(event, {"eventTime"}),
                   time_at(event, {"lastTimestamp"})})
      .value_or(Time());
}

const Json* latest_event(const std::vector<Json>& events, const auto& matches) {
  const Json* latest = nullptr;
  for (const Json& event : events) {
    if (matches(event) && (latest == nullptr || time_of_event(event) >= time_of_event(*latest)))
      latest = &event;
  }
  return latest;
}

bool announces_node(const Json& event) {
  const std::string reason = text_at(event, {"reason"});
  return reason == "TriggeredScaleUp" || reason == "Nominated";
}

// Karpenter's refusal has the scheduler's reason, but words of its own.
bool refuses_node(const Json& event) {
  const std::string reason = text_at(event, {"reason"});
  return reason == "NotTriggerScaleUp" ||
         (reason == "FailedScheduling" && text_at(event, {"message"}).starts_with("Failed to schedule pod"));
}

}  // namespace

std::optional<Obstacle> start_obstacle_in_events(const std::vector<Json>& events) {
  const Json* latest = latest_event(events, [](const Json& event) {
    return std::ranges::count(kNotAboutTheStart, text_at(event, {"reason"})) == 0;
  });
  return latest == nullptr ? std::nullopt : obstacle_in_event(*latest);
}

std::optional<Obstacle> new_node_in_events(const std::vector<Json>& events, Time now) {
  const Json* latest =
      latest_event(events, [](const Json& event) { return announces_node(event) || refuses_node(event); });
  if (latest == nullptr || !announces_node(*latest) ||
      now >= time_of_event(*latest) + kLongestNodeProvisioning)
    return std::nullopt;
  return Obstacle{Obstacle::Kind::kAwaitingNode,
                  "waiting for a node from the autoscaler: " + reason_and_message(*latest)};
}

std::optional<std::string> deactivation_in_events(const std::vector<Json>& events) {
  for (const Json& event : events) {
    // Unlike the pod's condition, the event has the cause only in its words.
    std::string message = text_at(event, {"message"});
    if (at(event, {"reason"}) == "Stopped" && message.starts_with("The workload is deactivated"))
      return message;
  }
  return std::nullopt;
}

}  // namespace gradkeel::control
