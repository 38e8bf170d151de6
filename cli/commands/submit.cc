// `gradkeel submit`: makes a job from the command line, sends it to a cluster with a folder of code, and
// follows it.
#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/cluster/code.h"
#include "cli/cluster/submission.h"
#include "cli/commands/cluster_job_flags.h"
#include "cli/commands/commands.h"
#include "cli/commands/job_flags.h"
#include "cli/commands/job_result.h"
#include "cli/commands/output.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/os/process.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "common/text/units.h"
#include "common/yaml/yaml.h"
#include "operator/api/code.h"

namespace gradkeel::cli {
namespace {

constexpr const char* kSubmitExamples = R"(Examples:
  gradkeel submit --image IMAGE --gpu-count 8 --replicas 2 -- python train.py
  gradkeel submit job.yaml --name lr-3 --detach -- python train.py --lr 3e-4
  gradkeel submit --image IMAGE --cpu-ranks 2 --dry-run -- python train.py > job.yaml
  gradkeel submit --list-files

The code is what git would keep of the folder, so .gitignore applies. Its limit is )";

bool is_in_home_folder() {
  std::error_code ignored;
  return std::filesystem::equivalent(".", get_env("HOME").value_or(""), ignored);
}

// The flags that say what to do with the job.
struct SubmitOptions {
  void add_to(Flags& flags) {
    flags.text("--code", folder, "The folder to send, in which the command then runs");
    flags.toggle("--no-code", no_code, "Send no code, since the image has it");
    flags.toggle("--list-files", lists_files, "Only print the files that would be sent");
    flags.toggle("--dry-run", is_dry_run, "Only print the job. This needs no cluster");
    flags.toggle("-d,--detach", detaches, "Print the job's name, and do not follow it");
    flags.choice("-o,--output", output, {"yaml", "json"}, "With --dry-run or --detach: print the job so");
  }

  void check(const Flags& flags) const {
    if (no_code && (lists_files || flags.given("--code")))
      throw InvalidInput(cat("--no-code and ", lists_files ? "--list-files" : "--code", ": give just one"));
    if (int{lists_files} + int{is_dry_run} + int{detaches} > 1)
      throw InvalidInput("give just one of --list-files, --dry-run and --detach");
    if (!output.empty() && !is_dry_run && !detaches)
      throw InvalidInput("--output goes with --dry-run or --detach");
    if (!no_code && !lists_files && !flags.given("--code") && is_in_home_folder()) {
      throw InvalidInput(
          "this is your home folder, and keys such as those in .ssh and .kube would be sent as code; "
          "name the code's folder with --code, or give --no-code");
    }
  }

  std::string formatted(const Json& job) const {
    return output == "json" ? to_text(job) + '\n' : to_yaml(job);
  }

  std::string folder = ".";
  bool no_code = false;
  bool lists_files = false;
  bool is_dry_run = false;
  bool detaches = false;
  std::string output;
};

void print_files(const cluster::Code& code) {
  warn(code.warnings);
  std::string lines;
  for (const cluster::CodeFile& file : code.files) lines += printable(file.path) + '\n';
  print(lines);
}

// A job file may name its namespace.
void use_namespace_of(const Json& job, cluster::Options& cluster) {
  const std::string own = text_at(job, {"metadata", "namespace"});
  if (own.empty()) return;
  if (!cluster.name_space.empty() && cluster.name_space != own)
    throw InvalidInput(
        cat("metadata.namespace: is ", own, ", but --namespace is ", cluster.name_space, "; drop one"));
  cluster.name_space = own;
}

// Set in the job itself, since the chart's jobDefaults might name another.
void work_in_code_folder(Json& job) {
  Json& folder = job["spec"]["template"]["spec"]["containers"][0]["workingDir"];
  if (text_at(folder, {}).empty()) folder = api::kCodeFolder;
  if (!cat(text_at(folder, {}), '/').starts_with(cat(api::kCodeFolder, '/'))) {
    warn({cat("the code is in ", api::kCodeFolder, ", but the trainer's workingDir is ", text_at(folder, {}),
              "; remove that to run the code that is sent")});
  }
}

}  // namespace

int submit(const std::vector<std::string>& arguments) {
  Flags flags("gradkeel submit", "Runs a command on a cluster with this folder's code, and follows it.",
              cat(kSubmitExamples, '\n', cluster::describe_code_limits(), '.'));
  JobFlags job_flags(flags);
  ClusterJobFlags cluster_job_flags(flags);
  SubmitOptions options;
  options.add_to(flags);
  cluster::Options cluster;
  cluster.add_to(flags);
  if (!flags.parse(arguments)) return 0;
  options.check(flags);
  if (options.lists_files) {
    print_files(cluster::find_code(options.folder));
    return 0;
  }

  const bool is_from_file = job_flags.has_file();
  std::vector<std::string> warnings;
  Json job = job_flags.make_document(
      [&](Json& document) {
        cluster_job_flags.apply(is_from_file, options.folder, document);
        // So that validation sees a job with code. Its Secrets are named once it is known how many it needs.
        if (!options.no_code) document["spec"]["code"] = {{"secrets", Json::array({"code"})}};
        if (options.no_code && !at(document, {"spec", "code"}).is_null())
          throw InvalidInput(
              "--no-code: the job has spec.code, whose Secrets only sending code makes; remove one of the "
              "two");
      },
      warnings);
  warn(warnings);
  warn(cluster_job_flags.check(is_from_file, job));
  use_namespace_of(job, cluster);
  if (!cluster.name_space.empty()) job["metadata"]["namespace"] = cluster.name_space;
  std::optional<cluster::Connection> connection;
  if (!options.is_dry_run) connection.emplace(cluster);

  std::string archive;
  std::string contents;
  if (!options.no_code) {
    const cluster::Code code = cluster::find_code(options.folder);
    warn(code.warnings);
    archive = cluster::pack(code);
    contents = cat(", with ", counted(code.files.size(), "file"), " (", describe_bytes(archive.size()),
                   " compressed)");
    cluster::name_code_secrets(archive, job);
    work_in_code_folder(job);
  }
  if (!connection) {
    print(options.formatted(job));
    return 0;
  }

  const Json stored = cluster::create_job(*connection, job, archive);
  const std::string name = text_at(stored, {"metadata", "name"});
  if (!options.output.empty()) {
    print(options.formatted(stored));
    return 0;
  }
  std::cerr << cat("gradkeel: submitted ", name, " to namespace ", connection->name_space(), contents, '\n');
  if (!options.detaches) return wait_for_result(cluster, *connection, stored, {.with_logs = true});
  print(name + '\n');
  return 0;
}

}  // namespace gradkeel::cli
