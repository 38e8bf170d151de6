// RunRecorder: keeps the record of a `gradkeel run`, and gathers the figures for its closing summary. If the
// record cannot be written it warns once, and the run goes on.
//
// The command makes it, and calls start() and finish(). Each round of the job is supervised in a forked
// process, which calls the methods in between on its copy. What that learns comes back through memory that
// the two share. Both have only one thread.
#pragma once

#include <memory>
#include <optional>

#include "cli/local/local_gpus.h"
#include "cli/records/log_writer.h"
#include "cli/records/record_writer.h"
#include "trainer/launcher/supervisor.h"

namespace gradkeel::cli {

class RunRecorder final : public ChildObserver {
 public:
  // `name` is the user's, or empty. `worker` and `master` are as in WorkerSelection. Throws InvalidInput if
  // the name is taken.
  RunRecorder(const std::string& name, const LocalJob& job, int worker, const std::string& master);
  RunRecorder(const RunRecorder&) = delete;
  RunRecorder& operator=(const RunRecorder&) = delete;

  // Empty if there is no record.
  std::string name() const { return writer_ ? writer_->name() : ""; }

  // Call it at least every minute while the run waits for GPUs.
  void keep_waiting();
  void start(const ClaimedGpus& claimed);

  // Before the round's first process starts.
  void begin_round(Children& children, int first_attempt);

  // Once the ranks have ended, while the sidecars at these ports still run.
  void end_ranks(const Outcome& outcome, const std::vector<int>& metrics_ports);

  // After the last output.
  void end_round();

  // Records the outcome, and prints the summary if any rank has started. `cause` is for an error outside the
  // rounds. A run that was refused before any rank started leaves no record, so that its name stays free.
  void finish(int exit_code, const std::string& cause = "");

  void on_output(const std::string& name, int fd, std::string_view text) override;
  void on_rank_start(const Child& rank, pid_t pid) override;
  void on_exit(pid_t pid, uint64_t peak_bytes) override;
  void on_poll() override;

 private:
  struct Shared;

  void begin_attempt(int attempt);
  void add_metrics(int port);
  void with_log(const std::function<void(records::LogWriter&)>& write);
  void save();
  void note_loss(const std::string& why);
  std::optional<std::string> take_warning();

  const std::chrono::seconds start_timeout_;
  const std::shared_ptr<Shared> shared_;
  records::RunRecord record_;
  std::optional<records::RecordWriter> writer_;

  // Only in a round's process.
  Children* children_ = nullptr;
  std::optional<records::LogWriter> log_;  // empty from an error until the next attempt
  std::map<pid_t, int> first_ranks_;       // of the processes that run
  Deadline next_flush_;
  bool have_ranks_ended_ = false;
};

}  // namespace gradkeel::cli
