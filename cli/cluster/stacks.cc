#include "cli/cluster/stacks.h"

#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "cli/cluster/stored_job.h"
#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/os/process.h"
#include "common/text/text.h"
#include "operator/api/training_job.h"

namespace gradkeel::cluster {
namespace {

// Any pod can answer for all, but its own sidecar or node may be what is stuck.
constexpr size_t kPodsAskedForStacks = 3;
constexpr size_t kMostBytesOfStacks = size_t{64} << 20;

// Empty unless its trainer is running.
std::vector<std::string> exec_arguments(const Json& pod) {
  if (!at(pod, {"metadata", "deletionTimestamp"}).is_null()) return {};
  // By name, since an admission webhook may put a container of its own first.
  const std::string trainer = text_at(pod, {"metadata", "annotations", api::kTrainerAnnotation});
  for (const Json& status : at(pod, {"status", "containerStatuses"})) {
    if (text_at(status, {"name"}) != trainer || at(status, {"state", "running"}).is_null()) continue;
    return {"exec",
            "--container=" + trainer,
            "pod/" + text_at(pod, {"metadata", "name"}),
            "--",
            cat(api::kMountRoot, "/tools/bin/gradkeel-launcher"),
            "--stacks",
            cat(api::kMountRoot, "/run/sidecar.sock")};
  }
  return {};
}

// Its output, or nothing if it has failed, in which case it has said why.
std::optional<std::string> run_kubectl(const Options& options, const std::vector<std::string>& arguments) {
  Command command{{"kubectl", "--namespace=" + options.name_space}, current_environment()};
  if (!options.kubeconfig.empty()) command.argv.push_back("--kubeconfig=" + options.kubeconfig);
  if (!options.context.empty()) command.argv.push_back("--context=" + options.context);
  command.argv.insert(command.argv.end(), arguments.begin(), arguments.end());
  Pipe pipe;
  pid_t kubectl = 0;
  try {
    kubectl = spawn(command, {.output = pipe.write_end.get()});
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat("the stacks of a TrainingJob need kubectl: ", error.what()));
  }
  pipe.write_end = Fd();
  std::string output = read_all(pipe.read_end.get(), "the output of kubectl", kMostBytesOfStacks);
  int status = 0;
  ::waitpid(kubectl, &status, 0);
  if (exit_code(status) != 0) return std::nullopt;
  return output;
}

}  // namespace

std::string read_stacks(const Options& options, const std::string& name) {
  const Connection connection(options);
  const Json job = connection.get_job(name);
  const Json pods = connection.list_pods(job);
  size_t asked = 0;
  for (const Json& pod : pods) {
    const std::vector<std::string> arguments = exec_arguments(pod);
    if (arguments.empty()) continue;
    if (auto text = run_kubectl({options.kubeconfig, options.context, connection.name_space()}, arguments))
      return *std::move(text);
    if (++asked == kPodsAskedForStacks) break;
  }
  if (asked > 0)
    throw Error(cat("no pod of TrainingJob ", name, " gave its stacks; kubectl has said why above"));
  throw InvalidInput(
      cat("TrainingJob ", name, " has no running pod (", phase_of(job), "), so it has no stacks"));
}

}  // namespace gradkeel::cluster
