#include "sidecar/server/monitor_thread.h"

#include <unistd.h>

#include <array>

#include "common/log/log.h"
#include "common/os/thread.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kShortestPause = 20ms;  // between ticks, since reports come in bursts

// Returns a function that says whether the process is frozen.
std::function<bool()> freeze_check(Fd status_file) {
  return [file = std::make_shared<Fd>(std::move(status_file))] {
    std::array<char, 256> start{};
    const ssize_t size = ::pread(file->get(), start.data(), start.size(), 0);
    const std::string_view text(start.data(), std::max<ssize_t>(size, 0));
    return text.find("\nState:\tT") != std::string_view::npos ||
           text.find("\nState:\tt") != std::string_view::npos;
  };
}

}  // namespace

MonitorThread::MonitorThread(Monitor::Config config, ClientRegistry& clients, AttemptFailure& failure,
                             Metrics& metrics)
    : worker_name_(config.ranks.describe(config.worker)),
      clients_(clients),
      failure_(failure),
      metrics_(metrics),
      monitor_(std::move(config)) {}

void MonitorThread::start(Transport& transport) {
  transport_ = &transport;
  thread_ = start_thread("for its monitor", [this](const std::stop_token& stop) { run(stop); });
}

void MonitorThread::finish() {
  thread_ = {};
  deliver_events();
  if (std::optional<Report> last = monitor_.final_report(Clock::now())) transport_->publish(std::move(*last));
  metrics_.set_waiting({});
  metrics_.set_warning("");
}

void MonitorThread::post(Event event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  woken_.notify_one();
}

void MonitorThread::watch_rank(int rank, int generation, std::shared_ptr<const Region> region,
                               Fd status_file) {
  const CallLog log = region->call_log();
  post(
      [rank, process = RankProcess{generation, log, std::move(region), freeze_check(std::move(status_file))}](
          Monitor& monitor) { monitor.ranks().connect(rank, process); });
}

void MonitorThread::watch_nccl(int rank, std::shared_ptr<const NcclCallLog> log, Fd status_file) {
  post([rank, process = WatchedProcess{std::move(log), freeze_check(std::move(status_file))}](
           Monitor& monitor) { monitor.ranks().watched(rank).connect(process); });
}

std::future<std::string> MonitorThread::all_stacks() {
  const auto reader = std::make_shared<std::promise<std::string>>();
  std::future<std::string> text = reader->get_future();
  post([this, reader](Monitor& monitor) {
    stack_readers_.push_back(reader);
    monitor.ask_for_all_stacks();
  });
  return text;
}

void MonitorThread::take_report(int worker, Report report) {
  const std::scoped_lock lock(mutex_);
  reports_[worker] = std::move(report);
  woken_.notify_one();
}

void MonitorThread::run(const std::stop_token& stop) try {
  while (!stop.stop_requested()) {
    deliver_events();
    metrics_.read_ranks_totals();
    carry_out(monitor_.tick(Clock::now(), failure_.is_set()));
    sleep_for(stop, kShortestPause);
    std::unique_lock lock(mutex_);
    woken_.wait_for(lock, stop, Monitor::kTickPeriod - kShortestPause,
                    [this] { return !events_.empty() || !reports_.empty() || monitor_.is_busy(); });
  }
} catch (const std::exception& error) {
  failure_.set(cat("the monitor of ", worker_name_, " failed: ", error.what()));
}

void MonitorThread::deliver_events() {
  std::unique_lock lock(mutex_);
  const std::vector<Event> events = std::exchange(events_, {});
  std::map<int, Report> reports = std::exchange(reports_, {});
  lock.unlock();
  for (const Event& event : events) event(monitor_);
  for (auto& [worker, report] : reports) monitor_.take_report(worker, std::move(report));
}

void MonitorThread::carry_out(Monitor::Actions actions) {
  if (actions.waiting) metrics_.set_waiting(std::move(*actions.waiting));
  for (const CallTotals& added : actions.totals) metrics_.record_many(added);
  for (const auto& [rank, lateness] : actions.lateness) metrics_.add_lateness(rank, lateness);
  if (actions.warning) {
    log::info(*actions.warning);
    clients_.tell_launcher(MessageType::kWarning, *actions.warning);
  }
  if (actions.stall_in_full) log::warning(*actions.stall_in_full);
  if (const auto& cause = actions.fail)
    failure_.raise(Cause::now(cause->kind, cause->text, cause->rank, cause->worker));
  for (GroupFailMessage& failed : actions.fail_groups) {
    failed.cause = Cause::now(failed.cause.kind, failed.cause.text, failed.cause.rank, failed.cause.worker);
    transport_->fail_group(failed);
  }
  if (actions.stop_job) transport_->stop_job(failure_.cause());
  if (actions.publish) transport_->publish(std::move(*actions.publish));
  for (const int32_t rank : actions.ask_for_stack)
    clients_.tell_rank(rank, MessageType::kStackRequest, bytes_of(rank));
  for (const int32_t rank : actions.ask_for_output)
    clients_.tell_launcher(MessageType::kStackRequest, bytes_of(rank));
  if (!actions.signal_for_stack.empty()) {
    std::string ranks;
    for (const int32_t rank : actions.signal_for_stack) ranks += bytes_of(rank);
    clients_.tell_launcher(MessageType::kStacks, ranks);
  }
  if (actions.all_stacks) {
    for (const auto& reader : std::exchange(stack_readers_, {})) reader->set_value(*actions.all_stacks);
  }
  if (actions.exit_checked) clients_.tell_launcher(MessageType::kExitChecked, *actions.exit_checked);
  if (actions.is_debugging)
    clients_.tell_launcher(MessageType::kDebugging, bytes_of(uint8_t{*actions.is_debugging}));
  if (actions.all_launched) clients_.announce(MessageType::kAllLaunched, "");
  if (const auto& warning = actions.late_warning) {
    metrics_.set_warning(*warning);
    if (warning->empty()) return;
    log::info(*warning);
    clients_.tell_launcher(MessageType::kWarning, *warning);
  }
}

}  // namespace gradkeel
