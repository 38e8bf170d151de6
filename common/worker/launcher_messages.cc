#include "common/worker/launcher_messages.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "common/text/text.h"

namespace gradkeel {
namespace {

using Fields = nlohmann::json;

constexpr off_t kLongestMessage = 1 << 20;

Fields fields_of(const std::optional<Cause>& cause) { return cause ? Fields(cause->to_string()) : Fields(); }

std::optional<Cause> cause_in(const Fields& field) {
  return field.is_null() ? std::nullopt : std::optional(Cause::parse(field.get<std::string>()));
}

Fields fields_of(const RestartCounts& counts) { return to_document(counts); }

RestartCounts counts_in(const Fields& field) { return read_restart_counts(field.get<std::string>()); }

Fields fields_of(const AttemptResult& result) {
  return Fields::array(
      {fields_of(result.cause), result.error, result.is_leaving, result.stop_timeout.count()});
}

Fields fields_of(const StandbyMemory& memory) { return Fields::array({memory.bytes}); }

Fields fields_of(const AttemptStart& start) {
  return Fields::array({start.attempt, start.ranks.to_string(), start.worker, start.master.to_string(),
                        fields_of(start.counts)});
}

Fields fields_of(const RestartNotice& notice) {
  return Fields::array(
      {fields_of(notice.counts), notice.failures, notice.delay.count(), notice.cause.to_string()});
}

Fields fields_of(const ExitOrder& order) {
  return Fields::array(
      {order.end ? Fields(*order.end) : Fields(), fields_of(order.cause), fields_of(order.counts)});
}

LauncherMessage message_in(uint8_t kind, const Fields& fields) {
  switch (kind) {
    case 0:
      return AttemptResult{cause_in(fields.at(0)), fields.at(1), fields.at(2),
                           std::chrono::seconds(fields.at(3).get<int64_t>())};
    case 1:
      return StandbyMemory{fields.at(0)};
    case 2:
      return AttemptStart{fields.at(0), RankMap::parse(fields.at(1).get<std::string>()), fields.at(2),
                          Address::parse(fields.at(3).get<std::string>()), counts_in(fields.at(4))};
    case 3:
      return RestartNotice{counts_in(fields.at(0)), fields.at(1), Milliseconds(fields.at(2).get<int64_t>()),
                           Cause::parse(fields.at(3).get<std::string>())};
    case 4:
      return ExitOrder{fields.at(0).is_null() ? std::nullopt : std::optional(fields.at(0).get<JobEnd>()),
                       cause_in(fields.at(1)), counts_in(fields.at(2))};
    default:
      throw Error("a message about a restart is of an unknown kind");
  }
}

}  // namespace

// The body is the message's place in LauncherMessage. Its fields may be longer than a Channel carries, so
// they go in an attached file.
bool send_launcher_message(const Channel& channel, const LauncherMessage& message) {
  const Fields fields = std::visit([](const auto& each) { return fields_of(each); }, message);
  const Fd file = Fd::checked(::memfd_create("gradkeel-message", MFD_CLOEXEC), "cannot make a message");
  return write_all(file.get(), fields.dump(-1, ' ', false, Fields::error_handler_t::replace)) &&
         channel.send(MessageType::kRestart, bytes_of(static_cast<uint8_t>(message.index())), file.get(),
                      false);
}

LauncherMessage read_launcher_message(const Message& message) try {
  struct stat status{};
  if (::fstat(message.attachment.get(), &status) != 0 || status.st_size > kLongestMessage)
    throw Error("a message about a restart has no fields, or too many");
  std::string text(status.st_size, '\0');
  text.resize(std::max<ssize_t>(::pread(message.attachment.get(), text.data(), text.size(), 0), 0));
  return message_in(decode<uint8_t>(message.body), Fields::parse(text));
} catch (const Fields::exception& error) {
  throw Error(cat("a message about a restart is malformed: ", printable(error.what())));
}

}  // namespace gradkeel
