#include "cli/commands/cluster_job_flags.h"

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/job/job_checks.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/job/rank_map.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "operator/api/references.h"

namespace gradkeel::cli {
namespace {

constexpr size_t kLongestNameStem = 30;
constexpr int kLongestTimeToLive = 1'000'000'000;

// "My Project" gives "my-project-", to which the API server adds five letters.
std::string name_stem_for(const std::string& folder) {
  std::error_code ignored;
  std::string stem;
  for (const char letter : std::filesystem::canonical(folder, ignored).filename().string()) {
    if (const auto byte = static_cast<unsigned char>(letter); std::isalnum(byte) != 0) {
      stem += static_cast<char>(std::tolower(byte));
    } else if (!stem.empty() && !stem.ends_with('-')) {
      stem += '-';
    }
  }
  stem = stem.empty() ? "job" : stem.substr(0, kLongestNameStem);
  return stem.ends_with('-') ? stem : stem + '-';
}

std::pair<std::string, std::string> split_at_equals(const std::string& word, const char* flag,
                                                    const char* form) {
  const size_t equals = word.find('=');
  if (equals == 0 || equals == std::string::npos)
    throw InvalidInput(cat(flag, ": must be ", form, ", not ", printable(word)));
  return {word.substr(0, equals), word.substr(equals + 1)};
}

// Replaces the entry that has the same `key`, or adds one.
void put_entry(Json& list, const char* key, const Json& entry) {
  for (Json& present : list) {
    if (at(present, {key}) != at(entry, {key})) continue;
    present = entry;
    return;
  }
  list.push_back(entry);
}

void add_claim(const std::string& word, Json& pod) {
  const auto [claim, path] = split_at_equals(word, "--volume", "CLAIM=PATH, such as datasets=/data");
  if (!path.starts_with('/'))
    throw InvalidInput(cat("--volume: the path must start with /, unlike \"", printable(path), '"'));
  // A claim's name may have dots and be long, and a volume's may not.
  const std::string name = "claim-" + to_hex(bytes_of(stable_hash(claim)));
  put_entry(pod["volumes"], "name", {{"name", name}, {"persistentVolumeClaim", {{"claimName", claim}}}});
  put_entry(pod["containers"][0]["volumeMounts"], "mountPath", {{"name", name}, {"mountPath", path}});
}

// The chart's jobDefaults can supply an image or a volume, and only the operator knows them.
bool defaults_may_supply(const std::string& problem) {
  const std::string path = problem.substr(0, problem.find(": "));
  return path == "spec.template.spec.containers[0].image" ||
         (path.find(".volumeMounts[") != std::string::npos && path.ends_with("].name"));
}

}  // namespace

ClusterJobFlags::ClusterJobFlags(Flags& flags) : flags_(flags) {
  flags.text("--image", image_, "The image to run the command in. It needs neither a shell nor gradkeel");
  flags.text("--name", name_, "The job's name (default: the folder's, and five random letters)");
  flags.number("--replicas", replicas_, 1, kMaxWorldSize, "The number of pods, each with all those ranks");
  flags.text("--node", node_, "The node to run on, which indices in --gpus need");
  flags.repeated("--env", variables_, "A variable for the command, as NAME=VALUE");
  flags.repeated("--volume", volumes_, "A PersistentVolumeClaim to mount, as CLAIM=PATH");
  flags.number("--ttl", time_to_live_, 0, kLongestTimeToLive,
               "Seconds after its end at which the job, its code and its logs are deleted (default: never)");
}

void ClusterJobFlags::apply_to_workers(bool is_from_file, Json& job) const {
  for (const char* flag : {"--replicas", "--node"}) {
    if (is_from_file && flags_.given(flag))
      throw InvalidInput(cat(flag, ": a job file has its own workers; set it there"));
  }
  Json& worker = job["spec"]["workers"][0];
  if (replicas_ > 0) worker["replicas"] = replicas_;
  if (!node_.empty()) worker["node"] = node_;
}

void ClusterJobFlags::apply(bool is_from_file, const std::string& folder, Json& job) const {
  if (!is_from_file && image_.empty())
    throw InvalidInput("--image: is missing; name an image that has what the command needs, such as PyTorch");
  Json& metadata = job["metadata"];
  if (flags_.given("--name")) {
    if (name_.empty()) throw InvalidInput("--name: is empty");
    metadata.erase("generateName");
    metadata["name"] = name_;
  } else if (!is_from_file) {
    metadata = {{"generateName", name_stem_for(folder)}};
  }
  apply_to_workers(is_from_file, job);
  if (flags_.given("--ttl")) job["spec"]["ttlSecondsAfterFinished"] = time_to_live_;

  Json& pod = job["spec"]["template"]["spec"];
  Json& trainer = pod["containers"][0];
  if (!is_from_file) trainer["name"] = "trainer";
  if (!image_.empty()) trainer["image"] = image_;
  for (const std::string& word : variables_) {
    const auto [name, value] = split_at_equals(word, "--env", "NAME=VALUE");
    put_entry(trainer["env"], "name", {{"name", name}, {"value", api::as_literal(value, "--env")}});
  }
  for (const std::string& word : volumes_) add_claim(word, pod);
}

std::string ClusterJobFlags::name_the_flag(const std::string& problem) const {
  constexpr auto kFlags = std::to_array<std::pair<std::string_view, const char*>>(
      {{"metadata.name", "--name"}, {"spec.workers[0].node", "--node"}});
  for (const auto& [path, flag] : kFlags) {
    if (problem.starts_with(cat(path, ": ")) && flags_.given(flag)) return flag + problem.substr(path.size());
  }
  return problem;
}

std::vector<std::string> ClusterJobFlags::check(bool is_from_file, const Json& job) const {
  std::vector<std::string> warnings;
  for (const std::vector<std::string>& problems : {metadata_problems(job), cluster_problems(job)}) {
    for (const std::string& problem : problems) {
      if (!is_from_file || !defaults_may_supply(problem))
        throw InvalidInput(printable(name_the_flag(problem)));
      warnings.push_back(problem + ", unless the chart's jobDefaults supply it");
    }
  }
  return warnings;
}

}  // namespace gradkeel::cli
