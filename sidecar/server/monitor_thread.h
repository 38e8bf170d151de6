// Runs the Monitor on a thread of its own: it gives it the time and what has happened, and does what it
// decides.
//
// Any thread may post to it, and none waits for the monitor. Events reach the monitor in the order posted,
// before it next reads the call logs.
#pragma once

#include <condition_variable>
#include <future>
#include <thread>

#include "sidecar/monitor/monitor.h"
#include "sidecar/peer/transport.h"
#include "sidecar/server/clients.h"
#include "sidecar/telemetry/metrics.h"

namespace gradkeel {

class MonitorThread {
 public:
  using Event = std::function<void(Monitor&)>;

  MonitorThread(Monitor::Config config, ClientRegistry& clients, AttemptFailure& failure, Metrics& metrics);

  // Between these two it uses the transport. At the end it tells the other workers that the ranks have gone.
  void start(Transport& transport);
  void finish();

  void post(Event event);

  // A rank has connected. `status_file` is its /proc/self/status, which shows whether it is frozen.
  void watch_rank(int rank, int generation, std::shared_ptr<const Region> region, Fd status_file);

  // Likewise for a process whose NCCL has loaded the plugin.
  void watch_nccl(int rank, std::shared_ptr<const NcclCallLog> log, Fd status_file);

  // The text of every rank's stack. It never becomes ready if the thread finishes first.
  std::future<std::string> all_stacks();

  // Of reports that wait for the monitor, only each worker's latest is kept.
  void take_report(int worker, Report report);

 private:
  void run(const std::stop_token& stop);
  void deliver_events();
  void carry_out(Monitor::Actions actions);

  const std::string worker_name_;
  ClientRegistry& clients_;
  AttemptFailure& failure_;
  Metrics& metrics_;
  Transport* transport_ = nullptr;
  Monitor monitor_;
  std::vector<std::shared_ptr<std::promise<std::string>>> stack_readers_;  // only the thread uses them

  std::mutex mutex_;
  std::condition_variable_any woken_;
  std::vector<Event> events_;
  std::map<int, Report> reports_;
  std::jthread thread_;
};

}  // namespace gradkeel
