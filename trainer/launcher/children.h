// Children: the processes that a launcher has started, their output, and the signals that it gets. It lasts
// as long as the launcher, over any number of attempts. `gradkeel run` has one for all its workers.
//
// It belongs to the only thread of its process, and no descendant outlives it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "trainer/launcher/output.h"
#include "trainer/launcher/standby.h"

namespace gradkeel {

class Children {
 public:
  struct Exit {
    pid_t pid = 0;
    int status = 0;  // as from waitpid
  };
  struct Events {
    std::vector<int> signals;
    std::vector<Exit> rank_exits;
    std::optional<std::string> sidecar_exit;  // "sidecar 1 was killed by signal 9 (Killed)"
  };

  explicit Children(bool keeps_standbys);
  ~Children();

  // Call it before any child starts. The observer must outlive this.
  void observe(ChildObserver& observer) {
    observer_ = &observer;
    output_.observe(observer);
  }

  void start_sidecar(Child sidecar, int inherited_fd);

  // Throws InvalidInput if the command cannot be started.
  pid_t start_rank(const Child& rank);

  // Likewise, but never from a standby. Its exit is among the `rank_exits`.
  pid_t start_exit_program(const Child& program);

  // Forwards output until something happens: a signal, an exit, input on one of `fds`, or the deadline. It
  // may return sooner.
  Events poll(Deadline deadline, const std::vector<int>& fds = {});

  // The first signal that asked to stop, or 0.
  int interruption() const { return interruption_; }

  // Has poll() call this when that signal comes.
  void on_interruption(std::function<void()> callback) { on_interruption_ = std::move(callback); }

  bool has_parent_died() const { return has_parent_died_; }

  // Between a SIGTSTP and the next SIGCONT.
  bool is_suspended() const { return is_suspended_; }

  // Every descendant that is neither a sidecar's nor a standby's.
  std::vector<pid_t> rank_descendants() const;

  // Kills those, and waits for them to go. If one does not, the result says which.
  std::optional<std::string> kill_ranks(Milliseconds timeout);

  // The same for good, and with the standbys. It does not wait again for a process that will not die.
  void end_ranks_and_standbys(Milliseconds timeout);

  // Stops the sidecars and all else, and writes the last of the output, and then `last_line` if there is one.
  void finish(const std::string& last_line);

  Output& output() { return output_; }
  const Standbys& standbys() const { return standbys_; }

 private:
  struct Sidecar {
    std::string name;
    pid_t pid = 0;
  };

  void reap(Events& events);
  void finish_output();

  ChildObserver* observer_ = nullptr;
  Fd signals_;
  Output output_;
  Standbys standbys_;
  std::vector<Sidecar> sidecars_;  // that are running
  std::vector<pid_t> ranks_;       // likewise
  std::optional<std::string> unreported_sidecar_exit_;
  int interruption_ = 0;
  std::function<void()> on_interruption_;
  bool has_started_rank_ = false;
  bool has_parent_died_ = false;
  bool has_stuck_process_ = false;
  bool is_suspended_ = false;
  bool is_finishing_ = false;
};

}  // namespace gradkeel
