#include "cli/local/gpu_queue.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "cli/local/gpu_claims.h"
#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

constexpr std::string_view kQueuePrefix = "gradkeel/queue/";
constexpr int64_t kHighestTicket = int64_t{1} << 62;

std::vector<QueueEntry> read_queue() {
  std::vector<QueueEntry> entries;
  for (const std::string& name : names_held(kQueuePrefix)) {
    if (std::optional<QueueEntry> entry = parse_queue_entry(name)) entries.push_back(*std::move(entry));
  }
  std::ranges::sort(entries, {}, &QueueEntry::ticket);
  return entries;
}

bool is_suspended(int pid) {
  return try_read_file(cat("/proc/", pid, "/status")).value_or("").find("\nState:\tT") != std::string::npos;
}

gpu::Run waiting_run(int pid) {
  struct stat process{};
  if (::stat(cat("/proc/", pid).c_str(), &process) != 0) return {.is_waiting = true};
  return {pid, user_name(process.st_uid), true};
}

}  // namespace

std::optional<QueueEntry> parse_queue_entry(std::string_view name) {
  const std::vector<std::string> parts = split(name, '/');
  if (parts.size() != 3) return std::nullopt;
  const int64_t ticket = parse_integer(parts[1]).value_or(0);
  const int64_t pid = parse_integer(parts[2]).value_or(0);
  if (ticket < 1 || ticket > kHighestTicket || pid < 1 || pid > INT32_MAX) return std::nullopt;
  return QueueEntry{parts[0], ticket, static_cast<int>(pid)};
}

QueuePlace join_gpu_queue(const std::vector<std::string>& uuids) {
  const std::vector<QueueEntry> queue = read_queue();
  QueuePlace place{queue.empty() ? 1 : queue.back().ticket + 1};
  for (const std::string& uuid : uuids) {
    place.sockets.push_back(hold_name(cat(kQueuePrefix, uuid, '/', place.ticket, '/', ::getpid())));
    if (!place.sockets.back()) throw Error("cannot queue for GPUs: another process has this run's place");
  }
  return place;
}

void add_runs_ahead(gpu::Inventory& inventory, const QueuePlace& place) {
  for (const QueueEntry& entry : read_queue()) {
    const auto card = std::ranges::find(inventory.cards, entry.uuid,
                                        [](const gpu::Card& each) { return each.device.uuid; });
    if (card == inventory.cards.end() || entry.ticket >= place.ticket) continue;
    // One reason is enough, and a present user is the better one.
    if (gpu::why_busy(*card).empty() && !is_suspended(entry.pid))
      card->runs.push_back(waiting_run(entry.pid));
  }
}

}  // namespace gradkeel::cli
