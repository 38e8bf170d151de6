#include "trainer/launcher/standby.h"

#include "common/error/error.h"
#include "common/job/cause.h"
#include "common/text/text.h"
#include "trainer/launcher/standby_rules.h"

namespace gradkeel {
namespace {

constexpr size_t kStandbysPerRank = 2;  // the second is for a fault that comes before the first is replaced
constexpr int kMostStandbyFailures = 3;
constexpr auto kStandbyTickPeriod = 100ms;
constexpr auto kPauseBeforeStandby = 1s;  // a warm rank has the CPUs to itself until it trains again
constexpr auto kPauseAfterShortage = 60s;
constexpr auto kStandbyLoadTimeout = 15min;
constexpr uint64_t kAssumedStandbySize = uint64_t{256} << 20;  // about what PyTorch takes

}  // namespace

Standbys::Standbys(bool enabled, std::function<void(const std::string&)> report)
    : enabled_(enabled), report_(std::move(report)) {}

pid_t Standbys::start(const Child& rank, const ChildFiles& files) {
  if (!enabled_) return spawn(rank.command, files);
  const auto known = places_.find(rank.place);
  if (const auto reason = why_no_standby(rank.command)) {
    if (known != places_.end()) places_.erase(known);
    const pid_t process = spawn(rank.command, files);
    say_once(rank, "starts cold: " + *reason);
    return process;
  }
  // A standby is a process of the old command, and its packages may have read those arguments.
  const bool is_restart = known != places_.end() && known->second.rank.command.argv == rank.command.argv;
  if (known != places_.end() && !is_restart) {
    places_.erase(known);
    say_once(rank, "starts cold: a variable in its command has another value in this attempt");
  }
  Place& place = places_[rank.place];
  read_notes(place);
  place.rank = rank;
  place.streams = StreamKinds::of(files);
  place.next_standby_at = std::max(place.next_standby_at, Clock::now() + kPauseBeforeStandby);
  place.catch_up_at = Clock::now() + kPauseBeforeStandby;
  if (place.limit == 0) return spawn(rank.command, files);

  const Command hooked = place.files.with_hook(rank.command, install_prefix());
  if (is_restart && rank.command.environment.contains("PET_NPROC_PER_NODE"))
    say_once(rank, "has a standby for its command alone: the ranks that the command starts are cold");
  if (const pid_t process = start_warm(place, hooked, files)) return process;
  if (is_restart && place.files.log_size() > 0) {
    say_once(rank, place.lacks_memory ? "starts cold: there is too little free memory for a standby"
                                      : "starts cold: its standby is not ready");
  } else if (is_restart) {
    say_once(rank,
             "starts cold: it has imported no installed package, or only after it replaced itself by exec");
  }
  return spawn(hooked, files);
}

pid_t Standbys::start_warm(Place& place, const Command& hooked, const ChildFiles& files) {
  const auto standby = std::ranges::find_if(place.standbys, &StandbyProcess::is_ready);
  if (standby == place.standbys.end()) return 0;
  const pid_t process = standby->become_rank(hooked, files);
  place.standbys.erase(standby);
  if (process != 0) place.failures = 0;
  return process;
}

void Standbys::tick() {
  if (places_.empty() || Clock::now() < next_tick_) return;
  next_tick_ = Clock::now() + kStandbyTickPeriod;
  for (auto& [number, place] : places_) {
    read_notes(place);
    follow_log(place);
  }
  if (!processes().empty() && is_memory_short(memory_rooms())) return drop_for_memory();
  for (auto& [number, place] : places_) add_standby(place);
}

// standby.py lists the kinds of notes. After "limit" or "stale", the standbys that exist have imported the
// wrong things.
void Standbys::read_notes(Place& place) {
  for (const std::string& line : place.files.take_notes()) {
    const std::vector<std::string> words = split(line, ' ');
    if (line.starts_with("ready ")) place.failures = 0;
    if (words.size() < 3 || words[0] == "ready") continue;
    if (words[0] == "limit")
      place.limit = std::clamp<int64_t>(parse_integer(words[1]).value_or(0), 0, place.limit);
    if (words[0] != "say") place.standbys.clear();
    say_once(place.rank, printable(join({words.begin() + 2, words.end()}, " ")));
  }
}

// A standby cannot be used while it catches up. So a rank's standbys take turns, and none begins just after
// an import, which may be one that a failing rank made on its way out.
void Standbys::follow_log(Place& place) {
  if (const uint64_t size = place.files.log_size(); std::exchange(place.log_size, size) != size)
    place.catch_up_at = Clock::now() + kPauseBeforeStandby;
  const size_t hung = place.standbys.remove_if(
      [](StandbyProcess& standby) { return standby.time_unready() > kStandbyLoadTimeout; });
  if (hung > 0) on_failure(place, cat("was not ready after ", describe(kStandbyLoadTimeout)));
  if (!std::ranges::all_of(place.standbys, &StandbyProcess::is_ready)) return;
  for (StandbyProcess& standby : place.standbys) {
    largest_standby_ = std::max(largest_standby_, standby.memory());
    if (Clock::now() >= place.catch_up_at && standby.catch_up(place.log_size)) return;
  }
}

void Standbys::on_rank_exit() {
  for (auto& [number, place] : places_) read_notes(place);
}

void Standbys::on_exit(pid_t process) {
  for (auto& [number, place] : places_) {
    const auto standby = std::ranges::find(place.standbys, process, &StandbyProcess::pid);
    if (standby == place.standbys.end()) continue;
    standby->on_reaped();
    read_notes(place);  // it may have left on purpose
    if (place.standbys.remove_if([](const StandbyProcess& each) { return each.pid() == 0; }) > 0)
      on_failure(place, "died");
  }
}

void Standbys::on_failure(Place& place, const std::string& what) {
  place.next_standby_at = std::max(place.next_standby_at, Clock::now() + kPauseBeforeStandby);
  if (++place.failures < kMostStandbyFailures) return;
  place.limit = 0;
  place.standbys.clear();
  say_once(place.rank,
           cat("starts cold: ", kMostStandbyFailures, " of its standbys have failed, and the last ", what));
}

// The ranks' second standbys go first. A restart is as slow as its slowest rank, so the rest go together.
void Standbys::drop_for_memory() {
  const bool has_seconds =
      std::ranges::any_of(places_, [](const auto& entry) { return entry.second.standbys.size() > 1; });
  for (auto& [number, place] : places_) {
    place.next_standby_at = Clock::now() + kPauseAfterShortage;
    if (place.standbys.size() <= (has_seconds ? 1 : 0)) continue;
    place.standbys.pop_back();
    place.lacks_memory = place.standbys.empty();
    if (place.lacks_memory) say_once(place.rank, "gives up its standby: the memory limit is near");
  }
}

void Standbys::add_standby(Place& place) {
  if (place.limit == 0 || place.standbys.size() == kStandbysPerRank || Clock::now() < place.next_standby_at ||
      place.files.log_size() == 0 || !std::ranges::all_of(place.standbys, &StandbyProcess::is_ready))
    return;
  // Standbys that are still loading will grow.
  const uint64_t size = largest_standby_ > 0 ? largest_standby_ : kAssumedStandbySize;
  const uint64_t planned = (processes().size() + 1) * size;
  const bool has_room = has_room_for_standby(
      memory_rooms(), std::max(planned - std::min(planned, memory()), size), !place.standbys.empty());
  place.lacks_memory = !has_room && place.standbys.empty();
  if (!has_room || why_no_standby(place.rank.command)) {  // a script's #! line may have been edited
    place.next_standby_at = Clock::now() + kPauseBeforeStandby;
    return;
  }

  Command command = place.files.with_hook(place.rank.command, install_prefix());
  // For a package that reads it at its import. A wrong guess is noticed when the standby becomes the rank.
  std::string& attempt = command.environment["GRADKEEL_ATTEMPT"];
  attempt = cat(parse_integer(attempt).value_or(0) + 1 + std::ssize(place.standbys));
  if (!command.environment.contains("PET_NPROC_PER_NODE"))
    command.environment["TORCHELASTIC_RESTART_COUNT"] = attempt;
  try {
    place.standbys.emplace_back(std::move(command), place.limit, place.streams);
  } catch (const Error& error) {
    on_failure(place, cat("could not be started: ", error.what()));
  }
}

std::vector<pid_t> Standbys::processes() const {
  std::vector<pid_t> found;
  for (const auto& [number, place] : places_) {
    for (const StandbyProcess& standby : place.standbys) found.push_back(standby.pid());
  }
  return found;
}

uint64_t Standbys::memory() const {
  uint64_t bytes = 0;
  for (const auto& [number, place] : places_) {
    for (const StandbyProcess& standby : place.standbys) bytes += standby.memory();
  }
  return bytes;
}

// Ranks mostly have the same reason, so it is given for the first of them only.
void Standbys::say_once(const Child& rank, const std::string& text) {
  if (said_.insert(text).second) report_(cat(rank.name, ' ', text));
}

}  // namespace gradkeel
