// The part of JobFlags that makes the job as a document for a cluster.
#include <nlohmann/json.hpp>

#include "cli/commands/job_flags.h"
#include "cli/job/job_file.h"
#include "common/error/error.h"
#include "common/gpu/names.h"
#include "common/job/local_rank.h"
#include "common/text/text.h"
#include "operator/api/references.h"
#include "operator/api/warnings.h"
#include "operator/layout/layout.h"

namespace gradkeel::cli {
namespace {

Json placement_field(const placement::Rules& rules) {
  Json field = {{"policy", placement::name_of(rules.policy)}};
  if (!rules.ranks.empty()) field["ranks"] = rules.ranks;
  if (!rules.exclude.empty()) field["exclude"] = rules.exclude;
  for (const auto& [rank, bytes] : rules.reserved) field["reserved"][cat(rank)] = cat(bytes);
  return field;
}

// A file may have been read back from a cluster.
void drop_what_a_cluster_adds(Json& job) {
  job.erase("status");
  for (const char* field : {"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"})
    job["metadata"].erase(field);
}

}  // namespace

Json JobFlags::document_from_command() const {
  const gpu::Request request = requested_gpus();
  Json job = job_for_command(request);
  if (request.count > 0) job["spec"]["workers"][0]["gpuCount"] = request.count;
  if (request.names.empty()) return job;
  Json gpus = Json::array();
  for (const std::string& name : request.names) {
    const std::optional<int> index = gpu::index_in(name);
    gpus.push_back(index ? Json(*index) : Json(name));
  }
  job["spec"]["workers"][0] = {{"gpus", gpus}};
  return job;
}

// Unlike `gradkeel run`, it lets a command replace the file's, so that one file serves a sweep.
Json JobFlags::document_from_file() const {
  refuse_flags_beside_file(true);
  std::vector<std::string> ignored;  // make_document() finds the warnings that remain once the flags apply
  Json job = *find_job(read_input(file_), source_of(file_), ignored).source;
  drop_what_a_cluster_adds(job);
  return job;
}

Json JobFlags::make_document(const std::function<void(Json&)>& complete, std::vector<std::string>& warnings) {
  Json job = has_file() ? document_from_file() : document_from_command();
  Json& trainer = job["spec"]["template"]["spec"]["containers"][0];
  if (!command_.empty()) {
    trainer.erase("args");
    trainer["command"] = Json::array();
    for (const std::string& word : command_)
      trainer["command"].push_back(api::as_literal(word, "the command"));
  }
  if (pass_local_rank_) {
    trainer["command"] = with_local_rank(api::command_of(trainer), "$(LOCAL_RANK)");
    trainer.erase("args");
  }
  if (check_gradients_) {
    // Of two entries with one name, the last counts.
    trainer["env"].push_back({{"name", "GRADKEEL_CHECK_GRADIENTS"}, {"value", "on"}});
  }
  complete(job);
  apply_flags(std::move(job));
  if (placement_.any()) {
    Json placed = *job_.source;
    placed["spec"]["aggregation"]["placement"] =
        placement_field(placement_.resolve(Layout(job_).ranks.world_size(), job_.placement));
    apply_flags(std::move(placed));
  }
  for (const std::string& warning : api::find_warnings(job_)) warnings.push_back(name_the_flag(warning));
  return *job_.source;
}

}  // namespace gradkeel::cli
