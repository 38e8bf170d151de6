#include "sidecar/backend/nccl/nccl_log.h"

#include <fcntl.h>
#include <poll.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include "common/log/log.h"
#include "common/os/net.h"
#include "common/os/process.h"
#include "common/os/thread.h"
#include "sidecar/backend/nccl/network_warnings.h"

namespace gradkeel::nccl {
namespace {

std::optional<std::string_view> after(std::string_view line, std::string_view mark) {
  const size_t found = line.find(mark);
  if (found == std::string_view::npos) return std::nullopt;
  return line.substr(found + mark.size());
}

std::string_view before(std::string_view text, std::string_view ends) {
  return text.substr(0, text.find_first_of(ends));
}

bool debug_level_is(std::initializer_list<const char*> levels) {
  const std::string level = get_env("NCCL_DEBUG").value_or("");
  return std::ranges::any_of(levels,
                             [&](const char* each) { return ::strcasecmp(level.c_str(), each) == 0; });
}

// NCCL writes %h as the host's name, %p as the process's id, and %% as %.
Fd open_debug_file(std::string_view pattern) {
  std::string path;
  while (!pattern.empty()) {
    const std::string_view mark = pattern.substr(0, 2);
    const bool is_mark = mark == "%h" || mark == "%p" || mark == "%%";
    path += mark == "%h" ? cat(before(host_name(), ".")) : mark == "%p" ? cat(::getpid()) : cat(mark.front());
    pattern.remove_prefix(is_mark ? 2 : 1);
  }
  // A rank's NCCL or another sidecar may write to the same file, so nothing of it is overwritten.
  Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file) log::warning("cannot open NCCL_DEBUG_FILE, ", path, ", so NCCL's log goes to this one");
  return file;
}

}  // namespace

// "… NCCL INFO Channel 00/0 : 0[2] -> 1[3] [send] via NET/Socket/0"
std::optional<Link> link_in(std::string_view line) {
  const std::string_view channel = after(line, "NCCL INFO Channel ").value_or("");
  const auto from = parse_integer(before(after(channel, " : ").value_or(""), "["));
  const auto to = parse_integer(before(after(channel, " -> ").value_or(""), "["));
  const std::string_view transport = before(after(channel, " via ").value_or(""), "/ ");
  if (!from || !to || (transport != "P2P" && transport != "SHM" && transport != "NET")) return std::nullopt;
  return Link{static_cast<int>(*from), static_cast<int>(*to), std::string(transport)};
}

std::optional<std::string> network_in(std::string_view line) {
  const auto name = after(line, "NCCL INFO Using network ");
  if (!name) return std::nullopt;
  return std::string(trim(*name));
}

std::optional<std::string> warning_in(std::string_view line) {
  for (const char* level : {"NCCL WARN ", "NCCL ATTN "}) {
    if (const auto text = after(line, level)) return std::string(*text);
  }
  return std::nullopt;
}

Log::Log() : verbose_(debug_level_is({"INFO", "ABORT", "TRACE"})) {
  if (const auto path = get_env("NCCL_DEBUG_FILE"); path && (verbose_ || debug_level_is({"WARN", "ATTN"})))
    file_ = open_debug_file(*path);
  ::setenv("NCCL_DEBUG_FILE", cat("/proc/self/fd/", pipe_.write_end.get()).c_str(), 1);
  if (verbose_) return;
  ::setenv("NCCL_DEBUG", "INFO", 1);
  ::setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
}

std::jthread Log::follow(std::function<void(const Link&)> on_link) {
  return start_thread("to read NCCL's log", [this, report = std::move(on_link)](const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { stop_.signal(); });
    read_lines(report);
  });
}

void Log::expect_communicator(const std::vector<int>& members) {
  for (int position = 0; const int rank : members) {
    if (rank != position++) ranks_match_world_ = false;
  }
}

void Log::pass_on(std::string_view line, bool has_rdma) const {
  const std::optional<std::string> warning = warning_in(line);
  if (file_ && (verbose_ || warning)) write_all(file_.get(), cat(line, '\n'));
  if (verbose_ && !file_) {
    write_all(STDERR_FILENO, cat(line, '\n'));
  } else if (warning) {
    // NCCL gives this notice on every machine that has no RDMA.
    const bool is_routine = !has_rdma && *warning == "Failed to initialize NET plugin IB";
    log::write(is_routine ? log::Level::kInfo : log::Level::kWarning, "NCCL: " + *warning);
  }
}

void Log::read_lines(const std::function<void(const Link&)>& on_link) {
  std::set<std::string> networks;
  std::set<Link> links;
  const std::vector<std::string> rdma_devices = active_rdma_devices();
  std::optional<std::string> tcp_warning = sockets_warning(rdma_devices, current_environment());
  const auto take = [&](std::string_view line) {
    if (const auto network = network_in(line); network && networks.insert(*network).second)
      log::info("NCCL chose the network ", *network, *network == "Socket" ? " (TCP, not RDMA)" : "");
    if (const auto link = link_in(line); link && ranks_match_world_ && links.insert(*link).second) {
      log::info("NCCL joins rank ", link->from, " to rank ", link->to, " by ", link->transport);
      on_link(*link);
    }
    // NCCL chooses a network even for a job that sends nothing over it, so only a link counts.
    if (tcp_warning && after(line, " via NET/Socket/"))
      log::warning(*std::exchange(tcp_warning, std::nullopt));
    pass_on(line, !rdma_devices.empty());
  };

  std::string pending;
  std::array<char, 4096> chunk{};
  while (true) {
    std::array<pollfd, 2> entries{{{pipe_.read_end.get(), POLLIN, 0}, {stop_.fd(), POLLIN, 0}}};
    if (::poll(entries.data(), entries.size(), -1) < 0) continue;
    const ssize_t count = entries[0].revents != 0 ? ::read(entries[0].fd, chunk.data(), chunk.size()) : 0;
    if (count <= 0) return;
    pending.append(chunk.data(), count);
    for (size_t end = 0; (end = pending.find('\n')) != std::string::npos; pending.erase(0, end + 1))
      take(std::string_view(pending).substr(0, end));
  }
}

}  // namespace gradkeel::nccl
