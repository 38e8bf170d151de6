// `gradkeel stacks`: every rank's Python stack now, of a run on this machine or of a TrainingJob.
#include "cli/cluster/stacks.h"

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/commands/run_lookup.h"
#include "cli/top/run_info.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/os/net.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "trainer/launcher/job_stacks.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kStacksExamples = R"(Examples:
  gradkeel stacks train-3              a run on this machine, by its name or its process id
  gradkeel stacks translate -n team    a TrainingJob, through kubectl exec)";

[[noreturn]] void explain_absence(const records::StoredRun& run) {
  const records::RunRecord& whole = run.whole;
  if (has_ended(whole.state))
    throw InvalidInput(cat("run ", run.name, " has ended (", name_of(whole.state), "), so it has no stacks"));
  if (whole.state == records::RunState::kWaiting)
    throw InvalidInput(cat("run ", run.name, " is waiting for GPUs, so it has no stacks yet"));
  for (const records::RunRecord& worker : run.workers) {
    if (worker.host == host_name())
      throw Error(cat("run ", run.name, " has no attempt under way; try again in a moment"));
  }
  const std::string job = whole.slurm_step.substr(0, whole.slurm_step.find('.'));
  throw InvalidInput(cat(
      "run ", run.name, " is on ", whole.host, "; run this command there",
      job.empty() ? ""
                  : cat(", as with: srun --overlap --jobid ", job, " -N1 -n1 gradkeel stacks ", run.name)));
}

std::string stacks_of(const std::string& name, const cluster::Options& options) {
  const std::optional<records::StoredRun> recorded = find_recorded_run(name, options);
  for (const top::RunInfo& run : options.any() ? std::vector<top::RunInfo>() : top::find_runs()) {
    if (recorded ? recorded->name == run.name : name == run.job || name == cat(run.pid))
      return read_job_stacks(run.socket_path);
  }
  if (recorded) explain_absence(*recorded);
  std::string text;
  try_on_cluster(name, options, [&] { text = cluster::read_stacks(options, name); });
  return text;
}

}  // namespace

int stacks(const std::vector<std::string>& arguments) {
  std::string name;
  cluster::Options options;
  Flags flags("gradkeel stacks", "Shows every rank's Python stack now, with equal ones merged.",
              kStacksExamples);
  flags.required_text("NAME", name, "A run on this machine, or else a TrainingJob");
  options.add_to(flags);
  if (!flags.parse(arguments)) return 0;
  print(printable(stacks_of(name, options)) + '\n');
  return 0;
}

}  // namespace gradkeel::cli
