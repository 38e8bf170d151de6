// `gradkeel run`: makes a job from the command line, finds this machine's part in it, and runs that.
#include <unistd.h>

#include <iostream>
#include <thread>

#include "cli/commands/commands.h"
#include "cli/commands/job_flags.h"
#include "cli/commands/output.h"
#include "cli/local/job_runner.h"
#include "cli/local/rendezvous.h"
#include "cli/local/slurm.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/log/log.h"
#include "common/text/text.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kRunExamples = R"(Examples:
  gradkeel run --gpus 2,3 -- python train.py          rank 0 on GPU 2, and rank 1 on GPU 3
  gradkeel run --gpu-count 2 -- python train.py       two idle, well-connected GPUs
  gradkeel run --cpu-ranks 4 -- python train.py       four ranks without a GPU
  gradkeel run job.yaml                               every worker of a job, on this machine
  gradkeel run job.yaml --worker 1 --master host-0    one worker of a job that spans machines
  gradkeel run --gpus 2,3 --intercept -- python a.py  a script that asks for "nccl", unchanged
  gradkeel run --wait --name lr3 job.yaml             once its GPUs are idle; then gradkeel logs lr3
  srun --gpus-per-node 4 gradkeel run -- python a.py  a worker for each of Slurm's tasks, on its GPUs)";

constexpr auto kGpuPollPeriod = 500ms;

// Makes this run the worker of its Slurm task. Flags describe only that worker, so the tasks tell each other
// how many ranks they have. Returns the socket that keeps the rendezvous port free.
Fd join_slurm_step(const SlurmTask& task, bool has_file, WorkerSelection& selection, LocalJob& job) {
  const Address master =
      selection.master.empty() ? task.master : Address::parse(selection.master, task.master.port);
  selection = {task.number, master.to_string()};
  RankMap& ranks = job.config.ranks;
  if (has_file) {
    if (ranks.workers() == task.count) return {};
    throw InvalidInput(cat("srun started ", task.count,
                           " tasks, but the job needs one for each worker; use srun --ntasks ",
                           ranks.workers()));
  }
  RankCounts gathered = exchange_rank_counts(task.count, task.number, ranks.world_size(), master, job.config);
  ranks = gathered.ranks;
  if (!job.gpu_requests.empty()) job.gpu_requests = {{task.number, job.gpu_requests.at(0)}};
  selection.master = gathered.rendezvous.to_string();
  return std::move(gathered.reservation);
}

void check_worker_flag(int worker, bool has_file, const RankMap& ranks) {
  if (worker >= 0 && !has_file)
    throw InvalidInput("--worker: needs a job file, which says what the other workers are");
  if (worker >= ranks.workers())
    throw InvalidInput(cat("--worker: the job has workers 0 to ", ranks.workers() - 1, ", not ", worker));
}

ClaimedGpus queue_for_gpus(const LocalJob& job, int worker, RunRecorder& recorder) {
  bool has_told = false;
  return wait_for_gpus(job, worker, [&](const std::string& obstacles) {
    if (!std::exchange(has_told, true))
      std::cerr << cat("gradkeel: waiting for GPUs:", printable(obstacles), '\n');
    recorder.keep_waiting();
    std::this_thread::sleep_for(kGpuPollPeriod);
  });
}

int run_recorded(const LocalJob& job, const WorkerSelection& selection, bool waits,
                 RunRecorder& recorder) try {
  const ClaimedGpus claimed =
      waits ? queue_for_gpus(job, selection.worker, recorder) : claim_gpus(job, selection.worker);
  warn(claimed.warnings);
  recorder.start(claimed);
  return run_job(job, claimed, selection, recorder);
} catch (const std::exception& error) {
  recorder.finish(dynamic_cast<const InvalidInput*>(&error) != nullptr ? 2 : 1, error.what());
  throw;
}

}  // namespace

int run(const std::vector<std::string>& arguments) {
  Flags flags("gradkeel run", "Runs a command as several ranks, or a TrainingJob file, without Kubernetes.",
              kRunExamples);
  JobFlags job_flags(flags);
  WorkerSelection selection;
  flags.number("--worker", selection.worker, 0, kMaxWorldSize, "Run only this worker of the job");
  flags.text("--master", selection.master,
             "HOST[:PORT] of worker 0; the port defaults to the job's masterPort");
  std::string name;
  flags.text("--name", name,
             "Of the run's record, for ls, logs and stacks (default: the script's and a number)");
  bool waits = false;
  flags.toggle("--wait", waits, "Wait in turn until the GPUs are idle, and neither refuse nor share them");
  if (!flags.parse(arguments)) return 0;
  if (const std::string problem = records::name_problem(name); flags.given("--name") && !problem.empty())
    throw InvalidInput(cat("--name: \"", name, "\" ", problem));
  log::configure_from_environment();

  const std::optional<SlurmTask> task =
      selection.worker < 0 ? slurm_task(current_environment(), ::isatty(STDIN_FILENO) != 0) : std::nullopt;
  // One batch script may serve steps of any size, so a step of one task does without its --master.
  if (!task && selection.worker < 0 && !selection.master.empty() && get_env("SLURM_STEP_NUM_TASKS") == "1") {
    warn({"--master has no effect, since srun started only one task"});
    selection.master.clear();
  }
  if (!task && (selection.worker >= 0) == selection.master.empty())
    throw InvalidInput("--worker and --master go together; give both");
  if (!job_flags.has_ranks() && slurm_gave_gpus(current_environment()))
    job_flags.use_gpus(slurm_gpus(list_gpus(), task));

  LocalJob job = job_flags.make_job();
  check_worker_flag(selection.worker, job_flags.has_file(), job.config.ranks);
  warn(job.warnings);
  if (job.master_port != api::kDefaultMasterPort && selection.worker < 0)
    warn({"spec.masterPort has no effect here, since only --worker meets the others at that port"});
  const Fd reservation = task ? join_slurm_step(*task, job_flags.has_file(), selection, job) : Fd();
  warn(job_flags.finish(job));
  RunRecorder recorder(name, job, selection.worker, selection.master);
  if (!name.empty()) job.config.job_name = name;
  const int exit_code = run_recorded(job, selection, waits, recorder);
  recorder.finish(exit_code);
  return exit_code;
}

}  // namespace gradkeel::cli
