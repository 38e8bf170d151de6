#include "sidecar/snapshot/requests.h"

#include <nlohmann/json.hpp>

#include "common/text/text.h"

namespace gradkeel::snapshot {
namespace {

using Json = nlohmann::json;

// In the order of their enums.
constexpr std::array kRoleNames{"own", "copy", "handed_over"};
constexpr std::array kCopyStateNames{"none", "sending", "done", "failed"};

// A request's fields. Each method throws InvalidInput if its field is absent or out of bounds.
class Fields {
 public:
  explicit Fields(std::string_view line) : object_(Json::parse(line, nullptr, false)) {
    if (!object_.is_object())
      throw InvalidInput("a request about snapshots must be one JSON object on one line");
  }

  std::string text(const char* key, size_t longest = kLongestName) const {
    const Json& value = at(key);
    if (!value.is_string() || value.get_ref<const std::string&>().size() > longest)
      refuse(key, cat("text of at most ", longest, " bytes"));
    return value.get<std::string>();
  }

  // A number above INT64_MAX would read as a negative one.
  template <typename T>
  T integer(const char* key, T least, T most = std::numeric_limits<T>::max()) const {
    const Json& value = at(key);
    if (!value.is_number_integer() || (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) ||
        value.get<int64_t>() < least || value.get<int64_t>() > most)
      refuse(key, cat("a whole number from ", least, " to ", most));
    return value.get<T>();
  }

  double seconds() const {
    const Json& value = at("seconds");
    if (!value.is_number() || value.get<double>() < 0) refuse("seconds", "a number of at least 0");
    return value.get<double>();
  }

  bool flag(const char* key) const {
    if (!at(key).is_boolean()) refuse(key, "true or false");
    return at(key).get<bool>();
  }

  int64_t step() const { return integer<int64_t>("step", INT64_MIN); }
  PartId id() const { return {text("name"), text("save"), integer<int32_t>("rank", 0)}; }

 private:
  const Json& at(const char* key) const {
    const auto found = object_.find(key);
    if (found == object_.end()) throw InvalidInput(cat("a request about snapshots lacks \"", key, '"'));
    return *found;
  }

  [[noreturn]] static void refuse(const char* key, std::string_view wanted) {
    throw InvalidInput(cat("a snapshot's \"", key, "\" must be ", wanted));
  }

  const Json object_;
};

// Another pod's reason for a refusal may not be UTF-8.
Reply reply_with(const Json& fields = Json::object()) {
  return {fields.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

Reply reply_with_buffer(const HeldPart& part) {
  return {reply_with({{"buffer", part.slot.buffer}, {"capacity", part.slot.capacity}}).line, part.buffer};
}

Reply on_hello(const RequestContext& context) {
  const Config& config = context.config;
  const auto attempt = context.store.members();
  const bool has_begun = !attempt->members.empty();
  return reply_with({{"protocol", kProtocol},
                     {"job", config.job_id},
                     {"node", config.node},
                     {"worker", has_begun ? attempt->worker : config.worker},
                     {"workers", has_begun ? std::ssize(attempt->members) : config.workers},
                     {"in_place", config.in_place},
                     {"on_cluster", config.on_cluster},
                     {"own_container", config.own_container}});
}

// The rooms are read last, so that memory which is allocated meanwhile is never counted both as held and
// free.
Reply on_room(const Fields& fields, PartStore& store) {
  const uint64_t held = store.bytes_held(fields.text("name"));
  Json rooms = Json::array();
  for (const MemoryRoom& room : store.rooms()) rooms.push_back({{"limit", room.limit}, {"free", room.free}});
  return reply_with({{"rooms", rooms}, {"held", held}});
}

Reply on_begin(const Fields& fields, PartStore& store) {
  const PartLabel label{fields.id(), fields.step(), fields.integer<int32_t>("ranks", 1),
                        static_cast<uint64_t>(fields.integer<int64_t>("bytes", 0, kLargestPart)),
                        fields.text("note", kLongestNote)};
  return reply_with_buffer(store.begin(label, fields.text("keep")));
}

Reply on_commit(const Fields& fields, const RequestContext& context) {
  const HeldPart part = context.store.commit(fields.id(), fields.integer<int32_t>("partner", -1));
  if (part.slot.partner >= 0) context.sender.copy(part);
  return reply_with();
}

Reply on_wait(const Fields& fields, PartStore& store, const std::stop_token& stop) {
  constexpr double kLongestWait = 1e9;  // seconds, which the clock can still count
  const std::chrono::duration<double> time(std::min(fields.seconds(), kLongestWait));
  const CopyOutcome outcome =
      store.wait_for_copy(fields.id(), Clock::now() + std::chrono::ceil<Clock::duration>(time), stop);
  return reply_with({{"copy", kCopyStateNames.at(static_cast<size_t>(outcome.state))}, {"why", outcome.why}});
}

Reply on_list(PartStore& store) {
  Json parts = Json::array();
  for (const Slot& slot : store.whole_parts()) {
    const PartLabel& label = slot.label;
    parts.push_back({{"name", label.id.name},
                     {"save", label.id.save},
                     {"rank", label.id.rank},
                     {"step", label.step},
                     {"ranks", label.ranks},
                     {"bytes", label.bytes},
                     {"note", label.note},
                     {"role", kRoleNames.at(static_cast<size_t>(slot.role))},
                     {"partner", slot.partner}});
  }
  return reply_with({{"parts", parts}});
}

Reply on_leave(PartStore& store) {
  store.leave();
  return reply_with();
}

Reply on_hand_over(const Fields& fields, const RequestContext& context, const std::stop_token& stop) {
  const int worker = fields.integer<int32_t>("worker", 0);
  const bool send_bytes = fields.flag("send");
  const HandOverOutcome outcome =
      context.sender.hand_over(context.store.open(fields.id()), worker, send_bytes, stop);
  return reply_with({{"kept", outcome.is_kept}, {"staying", outcome.is_staying}, {"why", outcome.why}});
}

Reply on_report(const Fields& fields, SnapshotMetrics& metrics) {
  const std::string event = fields.text("event");
  if (!metrics.report(fields.text("name"), event, fields.step(), fields.seconds()))
    throw InvalidInput(cat("the sidecar cannot record the event \"", event, "\" with those seconds"));
  return reply_with();
}

}  // namespace

Reply answer(std::string_view request, const RequestContext& context, const std::stop_token& stop) try {
  const Fields fields(request);
  const std::string op = fields.text("op");
  if (op == "hello") return on_hello(context);
  if (op == "room") return on_room(fields, context.store);
  if (op == "begin") return on_begin(fields, context.store);
  if (op == "commit") return on_commit(fields, context);
  if (op == "wait") return on_wait(fields, context.store, stop);
  if (op == "list") return on_list(context.store);
  if (op == "open") return reply_with_buffer(context.store.open(fields.id()));
  if (op == "leave") return on_leave(context.store);
  if (op == "hand_over") return on_hand_over(fields, context, stop);
  if (op == "report") return on_report(fields, context.metrics);
  throw InvalidInput(cat("the sidecar knows no request \"", op, "\" about snapshots"));
} catch (const Error& error) {
  return error_reply(error.what());
}

Reply error_reply(const std::string& text) { return reply_with({{"error", text}}); }

}  // namespace gradkeel::snapshot
