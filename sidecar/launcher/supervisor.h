#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "sidecar/launcher/bypass.h"
#include "sidecar/launcher/output.h"
#include "sidecar/launcher/ranks.h"
#include "sidecar/protocol/channel.h"

namespace gradkeel {

struct Outcome {
  int code = 0;
  std::string cause;  // of the first failure
};

// Starts, watches and stops ranks, and their sidecars where those are not containers. The first failure
// stops everything. Its process must have no other thread, and no descendant outlives it.
class Supervisor {
 public:
  struct Options {
    Milliseconds grace{};  // between asking the ranks to stop and killing them
    bool per_pod = false;
    int workers = 1;    // in the whole job
    std::string place;  // such as "in pod x": ends the cause of a failure here, for other workers' sake
  };

  explicit Supervisor(Options options);
  ~Supervisor();

  void start_sidecar(Child sidecar, int inherited_fd);

  // Waits for a sidecar to come up. Through it, a failure here reaches the other workers, and theirs us.
  Welcome join(const std::string& socket_path);

  // Has `run` warn if the ranks train without their sidecar. One supervisor of a job does, before it joins.
  void watch_for_bypass(const BypassWatch& watch) { bypass_ = watch; }

  void start_rank(const Child& rank);

  // Returns when all has ended.
  Outcome run();

  // Whether a signal asked it to stop, or 0.
  int interruption() const { return interruption_; }

  void say(const std::string& line) { output_.say(line); }

 private:
  struct Process {
    std::string name;
    pid_t pid = 0;
    bool running = true;
    bool group_lives = true;
  };

  Process start(const Child& child, int inherited_fd);
  void turn(Deadline deadline);
  void on_signal(int signal);
  void reap();
  void finish_output();
  void hear_sidecars();
  void look_at_descendants();
  void warn_of_bypass(const std::optional<std::string>& warning);
  void fail(int code, const std::string& cause);
  void fail_here(int code, const std::string& cause);
  void stop_ranks(int signal);
  void signal_ranks(int signal) const;
  bool ranks_remain() const;

  const Options options_;
  const Clock::time_point began_ = Clock::now();
  Fd signals_;
  Output output_;
  std::vector<Process> ranks_;
  std::vector<Process> sidecars_;
  std::list<Channel> channels_;
  std::optional<Outcome> failure_;
  BypassWatch bypass_;
  int interruption_ = 0;
  Deadline kill_at_ = kNever;  // set once the ranks have been asked to stop
};

}  // namespace gradkeel
