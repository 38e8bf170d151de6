#include "common/worker/restarts.h"

#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "common/error/error.h"
#include "common/job/rank_map.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

using Document = nlohmann::json;

constexpr std::array<std::string_view, 4> kEndNames{"Succeeded", "BackoffLimitExceeded", "FatalExitCode",
                                                    "Invalid"};
constexpr std::array<std::string_view, 5> kPhaseNames{"Waiting", "Running", "Stopping", "BackingOff",
                                                      "Ended"};
constexpr std::string_view kExitLinePrefix = "gradkeel-exit ";  // Cause::parse() skips such a line
constexpr int kLargestCount = 1 << 24;                          // so that no sum of them overflows
constexpr size_t kMostCauses = 32;
constexpr int kDeepestNesting = 8;

std::string dump(const Document& document) {
  return document.dump(-1, ' ', false, Document::error_handler_t::replace);
}

// Gives `read` the document, and turns whatever is wrong with either into an InvalidInput.
auto read_document(std::string_view json, std::string_view what, const auto& read) {
  const auto limit_depth = [](int depth, Document::parse_event_t, const Document&) {
    if (depth > kDeepestNesting) throw InvalidInput("it is nested too deeply");
    return true;
  };
  try {
    return read(Document::parse(json, limit_depth));
  } catch (const std::exception& error) {
    throw InvalidInput(
        cat(what, " cannot be read: ", printable(std::string_view(error.what()).substr(0, 200))));
  }
}

int number(const Document& value, std::string_view name, int least, int most = kLargestCount) {
  if (!value.is_number_integer() || value < least || value > most)
    throw InvalidInput(cat(name, " must be a whole number from ", least, " to ", most));
  return value.get<int>();
}

int number_at(const Document& object, const char* key, int least, int most = kLargestCount) {
  return number(object.at(key), key, least, most);
}

template <typename Enum>
Enum named(const auto& names, const Document& value) {
  const auto found = std::ranges::find(names, value.get<std::string>());
  if (found == names.end()) throw InvalidInput(cat(dump(value), " is unknown"));
  return static_cast<Enum>(found - names.begin());
}

Document write(const RestartCounts& counts) {
  Document document{{"failures", counts.failures}, {"byCause", counts.by_cause}};
  if (counts.saved_version > 0) document["savedVersion"] = counts.saved_version;
  if (counts.failures_before_save > 0) document["failuresBeforeSave"] = counts.failures_before_save;
  return document;
}

RestartCounts read_counts(const Document& document) {
  RestartCounts counts{number_at(document, "failures", 0)};
  for (const auto& [cause, count] : document.at("byCause").items()) {
    const auto is_letter = [](unsigned char letter) { return std::isalpha(letter) != 0; };
    if (cause.empty() || cause.size() > 32 || !std::ranges::all_of(cause, is_letter))
      throw InvalidInput("a cause must be one word");
    counts.by_cause[cause] = number(count, cause, 0);
    if (counts.by_cause.size() > kMostCauses) throw InvalidInput("it has too many causes");
  }
  if (document.contains("savedVersion")) counts.saved_version = number_at(document, "savedVersion", 0);
  if (document.contains("failuresBeforeSave"))
    counts.failures_before_save = number_at(document, "failuresBeforeSave", 0);
  return counts;
}

std::vector<Member> read_members(const Document& rows) {
  if (!rows.is_array() || rows.empty() || std::ssize(rows) > kMaxMembers)
    throw InvalidInput(cat("members must be a list of 1 to ", kMaxMembers));
  std::vector<Member> members;
  std::set<std::string> names;
  int world_size = 0;
  for (const Document& row : rows) {
    const Member& member = members.emplace_back(row.at(0).get<std::string>(), row.at(1).get<std::string>(),
                                                number(row.at(2), "a port", 1, 65535),
                                                number(row.at(3), "a member's ranks", 1, kMaxRanksPerWorker));
    if (member.name.empty() || member.host.empty()) throw InvalidInput("a member lacks its name or its host");
    if (!names.insert(member.name).second) throw InvalidInput(member.name + " is listed twice");
    world_size += member.ranks;
  }
  if (world_size > kMaxWorldSize) throw InvalidInput(cat("it has more than ", kMaxWorldSize, " ranks"));
  return members;
}

}  // namespace

int RestartCounts::restarts() const {
  int sum = 0;
  for (const auto& [cause, count] : by_cause) sum += count;
  return sum;
}

void RestartCounts::merge(const RestartCounts& other) {
  failures = std::max(failures, other.failures);
  for (const auto& [cause, count] : other.by_cause) by_cause[cause] = std::max(by_cause[cause], count);
  saved_version = std::max(saved_version, other.saved_version);
  failures_before_save = std::max(failures_before_save, other.failures_before_save);
}

std::string to_document(const RestartCounts& counts) { return dump(write(counts)); }

RestartCounts read_restart_counts(std::string_view json) {
  return read_document(json, "the counts of restarts", read_counts);
}

// A member is a list and not an object, which makes a large job's document a third shorter.
std::string to_document(const MemberList& list) {
  Document members = Document::array();
  for (const Member& member : list.members)
    members.push_back(Document::array({member.name, member.host, member.port, member.ranks}));
  Document document({{"version", list.version},
                     {"members", members},
                     {"masterPort", list.master_port},
                     {"nextAttempt", list.next_attempt},
                     {"bySidecars", write(list.by_sidecars)},
                     {"byOperator", write(list.by_operator)}});
  if (list.is_withdrawn) document["withdrawn"] = true;
  return dump(document);
}

MemberList read_member_list(std::string_view json) {
  return read_document(json, "the list of members", [](const Document& document) {
    return MemberList{number_at(document, "version", 1),           read_members(document.at("members")),
                      number_at(document, "masterPort", 1, 65535), number_at(document, "nextAttempt", 0),
                      read_counts(document.at("bySidecars")),      read_counts(document.at("byOperator")),
                      document.value("withdrawn", false)};
  });
}

std::string to_document(const RestartStatus& status) {
  Document document{{"phase", kPhaseNames.at(static_cast<size_t>(status.phase))},
                    {"version", status.version},
                    {"attempt", status.attempt},
                    {"attemptVersion", status.attempt_version},
                    {"counts", write(status.counts)},
                    {"missing", status.missing},
                    {"failures", Document::array()}};
  if (status.missing_count > 0) document["missingCount"] = status.missing_count;
  for (const auto& [member, cause] : status.departures) document["departures"][member] = cause.to_string();
  if (status.stop_cause) document["stopCause"] = status.stop_cause->to_string();
  for (const FailedAttempt& failed : status.failures) {
    document["failures"].push_back({{"attempt", failed.attempt},
                                    {"cause", failed.cause.to_string()},
                                    {"member", failed.member},
                                    {"alikeEverywhere", failed.alike_everywhere}});
  }
  return dump(document);
}

RestartStatus read_restart_status(std::string_view json) {
  return read_document(json, "the coordinator's status", [](const Document& document) {
    RestartStatus status{named<RestartStatus::Phase>(kPhaseNames, document.at("phase")),
                         number_at(document, "version", 0), number_at(document, "attempt", -1),
                         number_at(document, "attemptVersion", 0), read_counts(document.at("counts"))};
    for (const Document& name : document.at("missing"))
      status.missing.push_back(printable(name.get<std::string>()));
    if (document.contains("missingCount")) status.missing_count = number_at(document, "missingCount", 0);
    for (const auto& [member, cause] : document.value("departures", std::map<std::string, std::string>()))
      status.departures[printable(member)] = Cause::parse(cause);
    if (document.contains("stopCause"))
      status.stop_cause = Cause::parse(document["stopCause"].get<std::string>());
    for (const Document& failed : document.at("failures")) {
      status.failures.push_back(
          {number_at(failed, "attempt", 0), Cause::parse(failed.at("cause").get<std::string>()),
           printable(failed.at("member").get<std::string>()), failed.at("alikeEverywhere").get<bool>()});
    }
    return status;
  });
}

// It comes first, since a kubelet keeps only the start of the message in a pod with many containers.
std::string termination_message(const Cause& cause, const PodExit& exit, std::string_view suffix) {
  Document document{{"attempt", exit.attempt}, {"counts", write(exit.counts)}};
  if (exit.end) document["end"] = kEndNames.at(static_cast<size_t>(*exit.end));
  if (exit.has_exit_program) document["exitProgram"] = true;
  const std::string line = cat(kExitLinePrefix, dump(document), '\n');
  return cat(line, cause.to_string(Cause::kMaxBytes - line.size() - suffix.size()), suffix);
}

std::optional<PodExit> read_pod_exit(std::string_view termination_message) try {
  const std::string_view line = termination_message.substr(0, termination_message.find('\n'));
  if (!line.starts_with(kExitLinePrefix)) return std::nullopt;
  return read_document(line.substr(kExitLinePrefix.size()), "it", [](const Document& document) {
    PodExit exit{std::nullopt, number_at(document, "attempt", -1), read_counts(document.at("counts"))};
    if (document.contains("end")) exit.end = named<JobEnd>(kEndNames, document["end"]);
    exit.has_exit_program = document.value("exitProgram", false);
    return exit;
  });
} catch (const InvalidInput&) {
  return std::nullopt;
}

}  // namespace gradkeel
