#include "cli/commands/job_flags.h"

#include <array>
#include <nlohmann/json.hpp>

#include "cli/job/job_file.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/gpu/names.h"
#include "common/job/local_rank.h"
#include "common/text/text.h"
#include "operator/api/validation.h"
#include "operator/api/warnings.h"

namespace gradkeel::cli {
namespace {

// A job's longest timeout, some 31 years. The flags take more, as a way to say "never".
constexpr int kLongestTimeout = 1'000'000'000;

// For a problem or a warning at a job's `path`: the flag that sets that field, or a whole message where the
// job's own speaks of other fields too.
struct FlagWording {
  std::string_view path;
  const char* flag = nullptr;
  const char* message = nullptr;
};

constexpr auto kWordings = std::to_array<FlagWording>({
    {"spec.gpuVisibility", nullptr,
     "--gpu-visibility: own needs --launch perRank, since under perPod the command starts the ranks"},
    {"spec.aggregation.intercept", nullptr,
     "--intercept needs the aggregation sidecar: with none, the framework reduces"},
    {"spec.aggregation.watch", "--no-watch"},
    {"spec.aggregation.mps", "--mps"},
    {"spec.aggregation.compression", "--compression"},
    {"spec.encryption", "--encryption"},
    {"spec.aggregation.placement.ranks", "--ranks"},
    {"spec.aggregation.placement.exclude", "--exclude"},
    {"spec.aggregation.placement.reserved", "--reserved"},
    {"spec.hangTimeoutSeconds", "--hang-timeout"},
    {"spec.stallTimeoutSeconds", "--stall-timeout"},
    {"spec.warmStandby", nullptr,
     "--no-standby has no effect without --max-restarts, since nothing restarts in place"},
    {"spec.startTimeoutSeconds", "--start-timeout"},
});

constexpr std::string_view kCommandPath = "spec.template.spec.containers[0].command: ";

}  // namespace

JobFlags::JobFlags(Flags& flags) : flags_(flags) {
  flags.text("JOB", file_, "A TrainingJob file, or - for standard input");
  flags.text("--gpus", gpus_,
             "Run the command after -- on these GPUs, in rank order: nvidia-smi's indices, ranges or UUIDs");
  flags.number("--gpu-count", gpu_count_, 1, kMaxRanksPerWorker, "Or on so many idle GPUs");
  flags.number("--cpu-ranks", cpu_ranks_, 1, kMaxRanksPerWorker, "Or as so many ranks without a GPU");
  flags.choice("--gpu-visibility", gpu_visibility_, {"pod", "own"},
               "A rank sees all the run's GPUs (the default), or only its own with LOCAL_RANK=0");
  flags.choice("--aggregation", aggregation_, {"sidecar", "none"},
               "The sidecar reduces (the default), or leaves that to the framework");
  flags.toggle("--intercept", intercept_,
               "Serve a script's \"nccl\", \"gloo\" or default process groups through the sidecar");
  flags.toggle("--check-gradients", check_gradients_,
               "Fail at the first gradient that is not finite, and name its rank, step and parameter");
  flags.toggle("--no-watch", no_watch_, "Do not watch the NCCL calls that GPU ranks make themselves");
  flags.toggle("--mps", mps_, "Fail unless the ranks and the sidecar share their GPUs through MPS");
  flags.choice("--compression", compression_, {"none", "bfloat16"},
               "With bfloat16, float32 sums and means on the host cross between workers at half size");
  flags.choice("--encryption", encryption_, {"none", "tls"},
               "With tls, all that the workers' sidecars send each other is encrypted");
  flags.choice("--launch", launch_, {"perRank", "perPod"},
               "perRank (the default), or perPod to run the command once, as for torchrun");
  flags.toggle("--pass-local-rank", pass_local_rank_,
               "Give the script --local-rank=N, as torch.distributed.launch does");
  placement_.add_to(flags);
  flags.number("--hang-timeout", hang_timeout_, 1, INT32_MAX,
               "Seconds that ranks wait for an absent one (default: their process group's timeout)");
  flags.number("--stall-timeout", stall_timeout_, 1, INT32_MAX,
               "Seconds for which no collective may finish on any rank (default: any time)");
  flags.number("--start-timeout", start_timeout_, 1, INT32_MAX,
               "Seconds that workers and ranks may take to meet (default: 600)");
  flags.number("--max-restarts", max_restarts_, 0, api::kMaxBackoffLimit,
               "After a failure, restart the ranks in place, up to so many times");
  flags.toggle("--no-standby", no_standby_, "Keep no Python process ready for such a restart");
  flags.command(command_);
}

// The fields that the flags set, as a merge patch.
Json JobFlags::spec_from_flags() const {
  Json spec = Json::object();
  if (!launch_.empty()) spec["launch"] = launch_;
  if (!gpu_visibility_.empty()) spec["gpuVisibility"] = gpu_visibility_;
  if (!aggregation_.empty()) spec["aggregation"]["mode"] = aggregation_;
  if (intercept_) spec["aggregation"]["intercept"] = true;
  if (no_watch_) spec["aggregation"]["watch"] = false;
  if (mps_) spec["aggregation"]["mps"] = true;
  if (!compression_.empty()) spec["aggregation"]["compression"] = compression_;
  if (!encryption_.empty()) spec["encryption"] = encryption_;
  if (placement_.any()) spec["aggregation"]["placement"] = Json::object();  // finish() fills it in
  if (hang_timeout_ > 0) spec["hangTimeoutSeconds"] = std::min(hang_timeout_, kLongestTimeout);
  if (start_timeout_ > 0) spec["startTimeoutSeconds"] = std::min(start_timeout_, kLongestTimeout);
  if (stall_timeout_ > 0) spec["stallTimeoutSeconds"] = std::min(stall_timeout_, kLongestTimeout);
  if (flags_.given("--max-restarts")) {
    spec["restartStrategy"] = "InPlace";
    spec["backoffLimit"] = max_restarts_;
  }
  if (no_standby_) spec["warmStandby"] = false;
  return spec;
}

std::vector<std::string> JobFlags::rank_flags() const {
  std::vector<std::string> given;
  if (flags_.given("--gpus") || !gpus_.empty()) given.emplace_back("--gpus");
  if (gpu_count_ > 0) given.emplace_back("--gpu-count");
  if (cpu_ranks_ > 0) given.emplace_back("--cpu-ranks");
  return given;
}

void JobFlags::use_gpus(std::string gpus) { gpus_ = std::move(gpus); }

std::string JobFlags::name_the_flag(const std::string& finding) const {
  if (finding.starts_with(kCommandPath)) return finding.substr(kCommandPath.size());
  const std::string path = finding.substr(0, finding.find(": "));
  const auto* wording = std::ranges::find(kWordings, path, &FlagWording::path);
  if (wording == kWordings.end()) return finding;
  if (wording->message != nullptr) return wording->message;
  return flags_.given(wording->flag) ? wording->flag + finding.substr(path.size()) : finding;
}

void JobFlags::apply_flags(Json job) {
  job["spec"].merge_patch(spec_from_flags());
  if (const std::vector<std::string> problems = api::validate(job); !problems.empty())
    throw InvalidInput(name_the_flag(problems.front()));
  job_ = api::parse_job(std::make_shared<const Json>(std::move(job)));
  if (pass_local_rank_ && job_.per_pod)
    throw InvalidInput(
        "--pass-local-rank needs --launch perRank, since under perPod the command starts the ranks");
  // A stored job gets only a warning for this, since such jobs have been accepted.
  for (const char* flag : {"--hang-timeout", "--stall-timeout"}) {
    if (job_.sees_collectives() || !flags_.given(flag)) continue;
    throw InvalidInput(
        cat(flag,
            " needs the aggregation sidecar, or GPU ranks that are watched: otherwise gradkeel "
            "sees no collective"));
  }
}

gpu::Request JobFlags::requested_gpus() const {
  if (command_.empty()) {
    throw InvalidInput(
        "give a job file, or --gpus LIST, --gpu-count N or --cpu-ranks N and then -- COMMAND; "
        "see --help");
  }
  const std::vector<std::string> given = rank_flags();
  if (given.empty())
    throw InvalidInput("--cpu-ranks: is missing; say how many ranks to run, or give --gpus or --gpu-count");
  if (given.size() > 1)
    throw InvalidInput(cat(join(given, " and "), ": give just one of --gpus, --gpu-count and --cpu-ranks"));
  if (cpu_ranks_ != 0 && !gpu_visibility_.empty())
    throw InvalidInput("--gpu-visibility: CPU ranks see no GPU; leave it out, or give --gpus or --gpu-count");

  // The GPUs are checked against this machine when they are taken, and it may have more than a pod can.
  gpu::Request request{.field = given.front(), .count = gpu_count_};
  if (request.field == "--gpus") request.names = gpu::parse_names(gpus_, request.field);
  return request;
}

Json JobFlags::job_for_command(const gpu::Request& request) const {
  const int gpus = static_cast<int>(request.names.size()) + request.count;
  Json source = {{"apiVersion", api::kApiVersion}, {"kind", api::kKind}};
  source["metadata"]["name"] = "local";
  Json& spec = source["spec"];
  spec["workers"][0][gpus > 0 ? "gpuCount" : "cpuRanks"] =
      std::min(gpus, api::kMaxGpusPerWorker) + cpu_ranks_;
  spec["backoffLimit"] = 0;
  spec["template"]["spec"]["containers"][0]["command"] = command_;
  return source;
}

LocalJob JobFlags::job_from_command() {
  gpu::Request request = requested_gpus();
  const int gpus = static_cast<int>(request.names.size()) + request.count;
  apply_flags(job_for_command(request));

  LocalJob job = make_local_job(job_, current_environment());
  job.command.argv = command_;  // $(NAME) is expanded only in a file
  if (gpus > 0) {
    job.config.ranks = RankMap({gpus});
    job.gpu_requests[0] = std::move(request);
  }
  return job;
}

void JobFlags::refuse_flags_beside_file(bool takes_command) const {
  if ((!takes_command && !command_.empty()) || !rank_flags().empty() || !launch_.empty() ||
      !gpu_visibility_.empty() || !aggregation_.empty()) {
    throw InvalidInput(
        cat('"', file_,
            "\" is taken for a job file, which has its own ranks, GPUs, launch, aggregation and command; "
            "to run a command, put all of it after --"));
  }
}

LocalJob JobFlags::job_from_file() {
  refuse_flags_beside_file(false);
  std::vector<std::string> warnings_with_lines;
  const api::TrainingJob written = find_job(read_input(file_), source_of(file_), warnings_with_lines);
  file_warnings_ = api::find_warnings(written);
  apply_flags(*written.source);

  LocalJob job = make_local_job(job_, current_environment());
  // A flag may give a field its effect, as --max-restarts does for warmStandby.
  const std::vector<std::string> remaining = api::find_warnings(job_);
  for (const std::string& warning : file_warnings_) {
    if (std::ranges::count(remaining, warning) > 0) continue;
    std::erase_if(warnings_with_lines, [&](const std::string& line) { return line.ends_with(warning); });
  }
  job.warnings.insert(job.warnings.begin(), warnings_with_lines.begin(), warnings_with_lines.end());
  for (const api::Worker& worker : job_.workers) {
    if (worker.min_replicas.value_or(worker.replicas) == worker.replicas) continue;
    job.warnings.push_back(
        cat("spec.workers[", worker.entry,
            "].minReplicas has no effect here, since only a job on a cluster changes its size; all ",
            worker.replicas, " replicas run"));
  }
  job.spec_text = to_text(at(*written.source, {"spec"}));
  return job;
}

LocalJob JobFlags::make_job() {
  LocalJob job = has_file() ? job_from_file() : job_from_command();
  if (check_gradients_) job.command.environment["GRADKEEL_CHECK_GRADIENTS"] = "on";
  if (!pass_local_rank_) return job;
  with_local_rank(job.command.argv, "0");  // refuses a command that cannot take it
  job.passes_local_rank = true;
  return job;
}

std::vector<std::string> JobFlags::finish(LocalJob& job) {
  job_.placement = placement_.resolve(job.config.ranks.world_size(), job_.placement);
  job.config.placement = job_.placement;
  if (!has_file())
    job_.workers.front().replicas = job.config.ranks.workers();  // one for each of Slurm's tasks
  std::vector<std::string> warnings;
  for (const std::string& warning : api::find_warnings(job_)) {
    if (std::ranges::count(file_warnings_, warning) == 0) warnings.push_back(name_the_flag(warning));
  }
  return warnings;
}

}  // namespace gradkeel::cli
