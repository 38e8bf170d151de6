#include "operator/kube/events.h"

#include <nlohmann/json.hpp>

#include "common/log/log.h"

namespace gradkeel::kube {
namespace {

constexpr int kBurst = 25;
constexpr auto kRefill = 5min;

}  // namespace

bool EventBudget::spend(const std::string& key, Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  if (now - swept_at_ >= kRefill) {
    swept_at_ = now;
    std::erase_if(full_again_, [&](const auto& entry) { return entry.second <= now; });
  }
  Clock::time_point& full_again = full_again_[key];
  full_again = std::max(full_again, now);
  if (full_again - now > (kBurst - 1) * kRefill) return false;
  full_again += kRefill;
  return true;
}

void EventRecorder::record(const Json& object, bool warning, const std::string& reason,
                           const std::string& message) {
  const Json& metadata = at(object, {"metadata"});
  // By reason too, so that chatter never crowds out a failure.
  if (!budget_.spend(cat(text_at(metadata, {"uid"}), reason), Clock::now())) return;
  Json involved = {{"apiVersion", at(object, {"apiVersion"})}, {"kind", at(object, {"kind"})}};
  for (const char* field : {"name", "namespace", "uid"}) involved[field] = at(metadata, {field});
  const WallClock::time_point now = WallClock::now();
  // Events of one second are listed by name, so the name carries the time.
  const std::string name = cat(text_at(metadata, {"uid"}), '.', now.time_since_epoch() / 1ns);
  const Json event = {{"metadata", {{"name", name}}},
                      {"involvedObject", involved},
                      {"type", warning ? "Warning" : "Normal"},
                      {"reason", reason},
                      {"message", message},
                      {"source", {{"component", component_}}},
                      {"count", 1},
                      {"firstTimestamp", timestamp(now)},
                      {"lastTimestamp", timestamp(now)}};
  try {
    client_.create(kEvents.path(text_at(metadata, {"namespace"})), event);
  } catch (const Error& error) {
    log::warning("cannot record an event: ", error.what());
  }
}

}  // namespace gradkeel::kube
