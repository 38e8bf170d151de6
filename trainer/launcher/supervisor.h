// Supervisor: starts, watches and stops the ranks of one attempt. The launcher has one for its pod, and
// `gradkeel run` one for all the workers on its machine.
//
// It is a poll loop on the only thread of its process. Call join, start_rank and run, in that order. The
// first failure stops every rank. What they leave behind is for Children to end.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "common/ipc/channel.h"
#include "trainer/launcher/bypass.h"
#include "trainer/launcher/children.h"
#include "trainer/launcher/debuggers.h"
#include "trainer/launcher/output_filters.h"
#include "trainer/launcher/root_cause.h"

namespace gradkeel {

inline constexpr const char* kDeadlineMessage = "the job has run for longer than its activeDeadlineSeconds";

struct Outcome {
  int code = 0;
  std::optional<Cause> cause;  // of the first failure, or of an interruption
  std::string summary;         // to print: the cause without the output that has been shown already
  std::string error;           // the first error_signature() among the ranks
  bool has_lost_sidecar = false;
};

// A frozen sidecar without peers has nobody else to notice it. Counting pings, and not seconds, leaves out
// any time for which this process was stopped too.
struct PingCounter {
  // Call it every kPingPeriod. Says what is wrong once too many pings have gone unanswered.
  std::optional<std::string> ping(const Channel& channel);

  int allowed = 0;  // 0: any number
  int unanswered = 0;
};

// Connects to a sidecar that may still be starting. Between tries it calls `wait_until`, which returns false
// to give up, and the result is then empty. Throws the last Error if the sidecar is not up in time.
std::optional<SidecarConnection> await_sidecar(const std::string& socket_path,
                                               const std::function<bool(Deadline)>& wait_until);

class Supervisor {
 public:
  // It uses only the settings that all the job's workers share. `place`, such as "in pod x", is added to the
  // cause of a failure, so that other workers can tell where it happened. It is empty if every worker is
  // here. `deadline` is the job's activeDeadlineSeconds.
  Supervisor(Children& children, WorkerConfig config, std::string place, Deadline deadline = kNever);

  // Connects to a sidecar, once it is up. Failures travel between the workers through that connection.
  Welcome join(const std::string& socket_path);

  // Makes `run` warn if the ranks train without their sidecar. Only worker 0's supervisor calls it, before
  // `join`.
  void detect_bypass() { bypass_ = {config_.intercepts, config_.ranks.world_size()}; }

  // Waits for the master's name to resolve, which on a cluster it does only some time after its pod has
  // started.
  void await_dns(const std::string& host);

  void start_rank(const Child& rank);

  // Has `run` call this regularly.
  void every_second(std::function<void()> callback) { every_second_ = std::move(callback); }

  // Returns when every rank has ended, or has been sent SIGKILL.
  Outcome run();

 private:
  struct Process {
    Child child;  // without its command
    pid_t pid = 0;
    bool running = true;
    int code = 0;
    bool group_alive = true;
  };

  struct SidecarLink {
    Channel channel;
    PingCounter pings;
    bool watches = false;      // a rank's NCCL has loaded the plugin
    bool checks_exit = false;  // and the sidecar has yet to answer
  };

  void poll_once(Deadline deadline);
  void serve_debuggers();
  void await_output_filters();
  void on_signal(int signal);
  void lose_sidecar(const std::string& text);
  std::string first_error();
  void receive_from_sidecars();
  void on_message(SidecarLink& link, const Message& message);
  void send_to_sidecars(MessageType type, std::string_view body) const;
  void ping_sidecars();
  void on_rank_exit(Process& rank, int status);
  void check_exit(ExitedRanks ranks);
  void finish_exit_check();
  void await_other_workers();
  void inspect_descendants();
  void check_nccl_version(const std::vector<pid_t>& processes);
  void warn(const std::optional<std::string>& warning);
  std::string with_place(const std::string& text) const;
  void fail(Cause::Kind kind, int code, const std::string& text);
  void act_on_cause();
  void stop_ranks(int signal);
  void signal_ranks(int signal);
  std::vector<OutputFilters::Group> live_groups() const;
  bool ranks_remain() const;

  Children& children_;
  Output& output_;
  const WorkerConfig config_;
  const std::string place_;
  const Deadline job_deadline_;
  const Clock::time_point started_at_ = Clock::now();
  std::function<void()> every_second_;
  std::vector<Process> ranks_;
  std::list<SidecarLink> links_;
  Debuggers debuggers_{output_, config_.is_on_cluster()};
  bool is_debugging_ = false;  // as the sidecars were last told
  OutputFilters filters_{children_};
  BypassDetector bypass_;
  RootCauseTracker root_cause_;
  Deadline exit_check_ends_ = kNever;
  std::optional<Cause> culprit_;  // that the check has found
  bool looks_for_nccl_ = false;   // until its version is known
  bool cause_announced_ = false;
  bool launched_ = false;
  bool all_launched_ = false;
  Deadline next_warning_;
  bool has_lost_sidecar_ = false;
  Deadline kill_at_ = kNever;  // set once the ranks have been asked to stop
};

}  // namespace gradkeel
