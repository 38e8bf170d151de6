#include "operator/kube/watcher.h"

#include <nlohmann/json.hpp>

#include "common/log/log.h"
#include "operator/kube/backoff.h"

namespace gradkeel::kube {
namespace {

constexpr int kPageSize = 500;
constexpr auto kWatchTimeout = 290s;  // under the five minutes after which proxies cut idle connections
constexpr auto kHealthyWatch = 10s;

}  // namespace

std::string without_managed_fields(std::string_view text) {
  // In a string a quote has a backslash before it, so this can only be a key.
  constexpr std::string_view kStart = R"(,"managedFields":[)";
  const size_t start = text.find(kStart);
  if (start == std::string_view::npos) return std::string(text);
  int depth = 1;
  bool in_string = false;
  for (size_t next = start + kStart.size(); next < text.size(); ++next) {
    const char letter = text[next];
    if (letter == '\\') {
      ++next;
    } else if (letter == '"') {
      in_string = !in_string;
    } else if (!in_string && letter == '[') {
      ++depth;
    } else if (!in_string && letter == ']' && --depth == 0) {
      return std::string(text.substr(0, start)).append(text.substr(next + 1));
    }
  }
  return std::string(text);
}

Watcher::Watcher(Client& client, const Resource& resource, const std::string& label_selector, Store& store,
                 const std::string& name_space)
    : client_(client),
      resource_(resource),
      target_(cat(resource.path(name_space), "?labelSelector=", http::encode_query_value(label_selector))),
      store_(store),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Watcher::run(const std::stop_token& stop) {
  Backoff backoff(800ms, 30s);
  while (!stop.stop_requested()) {
    const Clock::time_point began = Clock::now();
    bool progressed = false;
    try {
      if (version_.empty()) list();
      const std::string from = version_;
      watch(stop);
      progressed = version_ != from;
    } catch (const std::exception& error) {
      const auto* refusal = dynamic_cast<const ApiError*>(&error);
      if (refusal != nullptr && refusal->kind == ApiError::Kind::kVersionLost) version_.clear();
      if (refusal != nullptr && refusal->kind == ApiError::Kind::kNotFound && resource_.optional) {
        version_.clear();
        store_.keep_only({}, UINT64_MAX);
        synced_ = true;
      } else if (!stop.stop_requested()) {
        log::warning("watching ", resource_.plural, ": ", error.what());
      }
    }
    if (progressed || Clock::now() - began >= kHealthyWatch) {
      backoff.reset();
    } else {
      sleep_for(stop, backoff.next());
    }
  }
}

void Watcher::list() {
  std::set<std::string> keys;
  Json page;
  list_sequence_ |= 1;
  do {
    const std::string token = text_at(page, {"metadata", "continue"});
    page = client_.list(cat(target_, "&limit=", kPageSize,
                            token.empty() ? "" : "&continue=", http::encode_query_value(token)),
                        [&](const Json& object) {
                          keys.insert(key_of(object));
                          store_.put(object);
                        });
  } while (!text_at(page, {"metadata", "continue"}).empty());
  store_.keep_only(keys, version_of(page));
  ++list_sequence_;
  version_ = text_at(page, {"metadata", "resourceVersion"});
  synced_ = true;
}

void Watcher::watch(const std::stop_token& stop) {
  client_.stream(
      cat(target_, "&watch=true&allowWatchBookmarks=true&timeoutSeconds=", kWatchTimeout.count(),
          "&resourceVersion=", http::encode_query_value(version_)),
      kWatchTimeout + 15s,
      [this](std::string_view line) {
        take_event(parse_json(without_managed_fields(line), "a watch event"));
      },
      stop);
}

void Watcher::take_event(const Json& event) {
  const std::string type = text_at(event, {"type"});
  const Json& object = at(event, {"object"});
  if (type == "ERROR") throw ApiError(static_cast<int>(integer_at(object, {"code"})), object);
  if (type == "ADDED" || type == "MODIFIED") store_.put(object);
  if (type == "DELETED") store_.erase(object);
  version_ = text_at(object, {"metadata", "resourceVersion"});
}

}  // namespace gradkeel::kube
