#include "cli/cluster/watch.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/kube/backoff.h"
#include "operator/kube/client.h"

namespace gradkeel::cluster {
namespace {

constexpr std::chrono::seconds kWatchLength =
    240s;  // under the time after which proxies cut idle connections

// Returns the list's version.
std::string report_list(const Json& list, std::set<std::string>& known, const WatchHandlers& handlers) {
  std::set<std::string> absent = std::exchange(known, {});
  for (const Json& object : at(list, {"items"})) {
    const std::string uid = text_at(object, {"metadata", "uid"});
    absent.erase(uid);
    known.insert(uid);
    handlers.on_change(object);
  }
  for (const std::string& uid : absent) handlers.on_delete(uid);
  return text_at(list, {"metadata", "resourceVersion"});
}

// Returns the event's version.
std::string report_event(const Json& event, std::set<std::string>& known, const WatchHandlers& handlers) {
  const std::string type = text_at(event, {"type"});
  const Json& object = at(event, {"object"});
  if (type == "ERROR") throw kube::ApiError(static_cast<int>(integer_at(object, {"code"})), object);
  const std::string uid = text_at(object, {"metadata", "uid"});
  if (type != "BOOKMARK") {
    known.insert(uid);
    handlers.on_change(object);
  }
  if (type == "DELETED") {
    known.erase(uid);
    handlers.on_delete(uid);
  }
  return text_at(object, {"metadata", "resourceVersion"});
}

}  // namespace

bool is_final_refusal(const std::exception& error) {
  const auto* refusal = dynamic_cast<const kube::ApiError*>(&error);
  return refusal != nullptr &&
         (refusal->code == 401 || refusal->code == 403 || refusal->code == kube::kNotFound);
}

void watch(const Connection& connection, const std::string& target, std::set<std::string> known,
           const WatchHandlers& handlers, const std::stop_token& stop) {
  kube::Backoff backoff(250ms, 15s);
  std::string version;
  int failures = 0;
  const auto note_success = [&] {
    failures = 0;
    backoff.reset();
  };
  do {
    try {
      if (version.empty()) version = report_list(connection.client().get(target), known, handlers);
      connection.client().stream(
          cat(target, "&watch=true&allowWatchBookmarks=true&timeoutSeconds=", kWatchLength.count(),
              "&resourceVersion=", http::encode_query_value(version)),
          kWatchLength + 15s,
          [&](std::string_view line) {
            version = report_event(parse_json(line, "a watch event"), known, handlers);
            note_success();
          },
          stop);
      note_success();
    } catch (const Error& error) {
      const auto* refusal = dynamic_cast<const kube::ApiError*>(&error);
      // An API server that is starting may refuse for a moment, so only a repeated refusal is final.
      constexpr int kFailuresThatCount = 3;
      if (refusal != nullptr && refusal->kind == kube::ApiError::Kind::kVersionLost) {
        version.clear();
      } else if (++failures >= kFailuresThatCount && is_final_refusal(error)) {
        throw;
      } else if (failures == kFailuresThatCount && !stop.stop_requested()) {
        handlers.on_outage(error.what());
      }
    }
  } while (sleep_for(stop, backoff.next()));
}

}  // namespace gradkeel::cluster
