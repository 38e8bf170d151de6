#include "cli/top/job_metrics.h"

#include <cmath>
#include <limits>

#include "common/job/cause.h"
#include "common/job/rank_map.h"
#include "common/text/text.h"

namespace gradkeel::top {
namespace {

constexpr double kLargestValue = 0x1p60;
constexpr double kMinDelay = 0.001;

std::string label_of(const Sample& sample, std::string_view name) {
  const auto found = sample.labels.find(name);
  return found == sample.labels.end() ? "" : one_line(found->second);
}

std::optional<int> rank_in(const Sample& sample, std::string_view label) {
  const int64_t rank = parse_integer(label_of(sample, label)).value_or(-1);
  return rank >= 0 && rank < kMaxWorldSize ? std::optional(static_cast<int>(rank)) : std::nullopt;
}

void apply(const Sample& sample, RankMetrics& rank) {
  const std::string& name = sample.name;
  const double value = std::clamp(sample.value, 0.0, kLargestValue);
  const auto bytes = static_cast<uint64_t>(value);
  if (name == "gradkeel_device_memory_used_bytes") rank.used = bytes;
  if (name == "gradkeel_device_memory_peak_bytes") rank.peak = bytes;
  if (name == "gradkeel_device_memory_total_bytes") rank.total = bytes;
  if (name == "gradkeel_aggregation_owned_bytes") rank.owned = bytes;
  if (name == "gradkeel_rank_waiting_seconds") rank.waiting_seconds = value;
  if (name == "gradkeel_rank_late_seconds_total") rank.late_seconds = value;
  if (name == "gradkeel_collective_duration_seconds_count") rank.calls[label_of(sample, "op")].count = value;
  if (name == "gradkeel_collective_duration_seconds_sum") rank.calls[label_of(sample, "op")].seconds = value;
  if (name == "gradkeel_collective_bytes_total") rank.calls[label_of(sample, "op")].bytes = value;
  if (name == "gradkeel_device_memory_bytes") {
    const auto* holder = std::ranges::find(kHolders, label_of(sample, "holder"));
    if (holder != kHolders.end()) rank.held.at(holder - kHolders.begin()) = bytes;
  }
  if (const auto peer = rank_in(sample, "peer"); peer && name == "gradkeel_peer_link_info")
    (label_of(sample, "source") == "nccl" ? rank.nccl_links : rank.links)[*peer] = label_of(sample, "link");
}

// Empty unless the pod has begun an attempt of a job that restarts in place.
std::optional<InPlaceMetrics> read_in_place(const std::vector<Sample>& samples) {
  InPlaceMetrics pod;
  bool has_attempt = false;
  for (const Sample& sample : samples) {
    const std::string& name = sample.name;
    const double value = std::clamp(sample.value, 0.0, kLargestValue);
    const auto count = static_cast<int>(std::fmin(value, std::numeric_limits<int>::max()));
    if (name == "gradkeel_attempt") {
      has_attempt = true;
      pod.attempt = count;
    }
    if (name == "gradkeel_world_size") pod.world_size = count;
    if (name == "gradkeel_restarts_total") pod.restarts[label_of(sample, "cause")] = count;
    if (name == "gradkeel_restart_duration_seconds_count") pod.timed_restarts = value;
    if (name == "gradkeel_restart_duration_seconds_sum") pod.restart_seconds = value;
    if (name == "gradkeel_training_seconds_total") pod.training_seconds = value;
    if (name == "gradkeel_standby_memory_bytes") pod.standby_bytes = static_cast<uint64_t>(value);
  }
  return has_attempt ? std::optional(pod) : std::nullopt;
}

void merge_pod(const InPlaceMetrics& pod, InPlaceMetrics& job) {
  if (pod.attempt >= job.attempt) {
    job.attempt = pod.attempt;
    job.world_size = pod.world_size;
  }
  for (const auto& [cause, count] : pod.restarts) job.restarts[cause] = std::max(job.restarts[cause], count);
  if (std::pair(pod.timed_restarts, pod.restart_seconds) >
      std::pair(job.timed_restarts, job.restart_seconds)) {
    job.timed_restarts = pod.timed_restarts;
    job.restart_seconds = pod.restart_seconds;
  }
  job.training_seconds = std::max(job.training_seconds, pod.training_seconds);
  job.standby_bytes += pod.standby_bytes;
}

// Memory and counts are those of every pod, even one that has been left out of the job.
void add_snapshot_totals(const std::vector<Sample>& samples, std::optional<SnapshotTotals>& totals) {
  uint64_t pod_bytes = 0;
  for (const Sample& sample : samples) {
    const std::string& name = sample.name;
    if (!name.starts_with("gradkeel_snapshot_")) continue;
    SnapshotTotals& job = totals ? *totals : totals.emplace();
    const double value = std::clamp(sample.value, 0.0, kLargestValue);
    if (name == "gradkeel_snapshot_memory_bytes") {
      (label_of(sample, "role") == "own" ? job.own_bytes : job.copy_bytes) += static_cast<uint64_t>(value);
      pod_bytes += static_cast<uint64_t>(value);
      job.largest_pod_bytes = std::max(job.largest_pod_bytes, pod_bytes);
    }
    if (name == "gradkeel_snapshot_save_duration_seconds_count") job.saves += value;
    if (name == "gradkeel_snapshot_save_duration_seconds_sum") job.save_seconds += value;
    if (name == "gradkeel_snapshot_skipped_saves_total") job.skipped_saves += value;
    if (name == "gradkeel_snapshot_failures_total") job.failures[label_of(sample, "place")] += value;
    if (name == "gradkeel_snapshot_restores_total") job.restores[label_of(sample, "place")] += value;
  }
}

void add_newest_saves(const std::vector<Sample>& samples, SnapshotTotals& job) {
  std::map<std::string, std::map<std::string, NewestSave, std::less<>>> pod;
  for (const Sample& sample : samples) {
    const auto save = [&]() -> auto& {
      return pod[label_of(sample, "checkpointer")][label_of(sample, "place")];
    };
    const double value = std::clamp(sample.value, 0.0, kLargestValue);
    if (sample.name == "gradkeel_snapshot_step") save().step = static_cast<int64_t>(value);
    if (sample.name == "gradkeel_snapshot_age_seconds") save().age_seconds = value;
  }
  for (auto& [checkpointer, by_place] : pod) job.newest_in_pods[checkpointer].push_back(std::move(by_place));
}

// Empty unless the pod has rank 0, and that has reported.
std::optional<Progress> progress_in(const std::vector<Sample>& samples) {
  std::optional<Progress> found;
  for (const Sample& sample : samples) {
    const std::string& name = sample.name;
    if (!name.starts_with("gradkeel_progress_")) continue;
    Progress& progress = found ? *found : found.emplace();
    const double value = std::clamp(sample.value, 0.0, kLargestValue);
    if (name == "gradkeel_progress_step") progress.step = static_cast<int64_t>(value);
    if (name == "gradkeel_progress_total_steps") progress.total = static_cast<int64_t>(value);
    if (name == "gradkeel_progress_loss") progress.loss = describe_loss(sample.value);
    if (name == "gradkeel_progress_step_duration_seconds") progress.seconds_per_step = value;
  }
  return found;
}

int attempt_of(const std::optional<InPlaceMetrics>& metrics) { return metrics ? metrics->attempt : -1; }

// The rank with the largest measure above `floor`; the lowest, of equals.
std::optional<int> rank_with_largest(const JobMetrics& metrics, double floor, const auto& measure) {
  std::optional<int> found;
  for (const auto& [number, rank] : metrics.ranks) {
    if (const double value = measure(number, rank); value > floor) {
      floor = value;
      found = number;
    }
  }
  return found;
}

// Larger for a fuller rank, and comparable among the ranks that have one.
std::map<int, int64_t> fullness_by_rank(const JobMetrics& metrics) {
  std::map<int, int64_t> gpus;
  std::map<int, int64_t> processes;
  for (const auto& [number, rank] : metrics.ranks) {
    if (rank.free()) gpus[number] = -static_cast<int64_t>(*rank.free());
    if (rank.used && !rank.on_gpu) processes[number] = static_cast<int64_t>(*rank.used);
  }
  return gpus.empty() ? processes : gpus;
}

// Without `earlier`, since the start. A rank that it lacks has no known baseline, and is left out.
std::map<std::string, CallTotals> mean_calls(const JobMetrics& now, const JobMetrics* earlier) {
  std::map<std::string, CallTotals> means;
  std::map<std::string, int> callers;
  for (const auto& [number, rank] : now.ranks) {
    if (earlier != nullptr && !earlier->ranks.contains(number)) continue;
    for (const auto& [op, calls] : rank.calls) {
      const bool known = earlier != nullptr && earlier->ranks.at(number).calls.contains(op);
      const CallTotals before = known ? earlier->ranks.at(number).calls.at(op) : CallTotals{};
      if (calls.count - before.count < 1) continue;
      means[op].count += calls.count - before.count;
      means[op].seconds += std::max(calls.seconds - before.seconds, 0.0);
      means[op].bytes += std::max(calls.bytes - before.bytes, 0.0);
      ++callers[op];
    }
  }
  for (auto& [op, sum] : means)
    sum = {sum.count / callers[op], sum.seconds / callers[op], sum.bytes / callers[op]};
  return means;
}

}  // namespace

std::optional<uint64_t> RankMetrics::free() const {
  return on_gpu && used ? std::optional(total - std::min(total, *used)) : std::nullopt;
}

// A save is in memory or copied once that holds for every pod. It is on disk once any pod says so.
std::optional<NewestSave> SnapshotTotals::newest(const std::string& checkpointer,
                                                 std::string_view place) const {
  std::vector<NewestSave> in_pods;
  for (const auto& pod : newest_in_pods.at(checkpointer)) {
    if (const auto found = pod.find(place); found != pod.end()) {
      in_pods.push_back(found->second);
    } else if (place == "partner" && pod.contains("memory")) {
      return std::nullopt;
    }
  }
  if (in_pods.empty()) return std::nullopt;
  const auto [oldest, latest] = std::ranges::minmax(
      in_pods, {}, [](const NewestSave& save) { return std::pair(save.step, -save.age_seconds); });
  return place == "disk" ? latest : oldest;
}

void JobMetrics::add(const std::vector<Sample>& samples) {
  const std::optional<InPlaceMetrics> pod = read_in_place(samples);
  add_snapshot_totals(samples, snapshots);
  if (attempt_of(pod) > attempt_of(in_place)) {
    ranks.clear();
    progress.reset();
    if (snapshots) snapshots->newest_in_pods.clear();
  }
  if (pod) merge_pod(*pod, in_place ? *in_place : in_place.emplace());
  if (attempt_of(pod) < attempt_of(in_place)) return;
  if (snapshots) add_newest_saves(samples, *snapshots);
  if (!progress) progress = progress_in(samples);
  for (const Sample& sample : samples) {
    if (!sample.name.starts_with("gradkeel_")) continue;
    if (name.empty()) name = label_of(sample, "training_job");
    const std::optional<int> number = rank_in(sample, "rank");
    if (!number || !std::isfinite(sample.value)) continue;
    const auto [entry, added] = ranks.try_emplace(*number);
    RankMetrics& rank = entry->second;
    if (added) {
      rank = {.node = label_of(sample, "node"),
              .on_gpu = label_of(sample, "kind") == "gpu",
              .gpu = label_of(sample, "gpu"),
              .uuid = label_of(sample, "uuid")};
    }
    apply(sample, rank);
  }
}

Summary::Summary(const JobMetrics& now, const JobMetrics& earlier) : calls(mean_calls(now, nullptr)) {
  const double seconds = std::chrono::duration<double>(now.time - earlier.time).count();
  const bool has_same_ranks = attempt_of(now.in_place) == attempt_of(earlier.in_place);
  if (has_same_ranks) {
    recent_seconds = seconds;
    recent_calls = mean_calls(now, &earlier);
  }
  if (now.in_place && earlier.in_place && seconds > 0) {
    // It falls when the oldest pod goes.
    const double trained = now.in_place->training_seconds - earlier.in_place->training_seconds;
    if (trained >= 0) training_share = std::min(trained / seconds, 1.0);
    training_share_seconds = seconds;
  }
  if (const auto fullness = fullness_by_rank(now); !fullness.empty()) {
    const auto by_fullness = &std::pair<const int, int64_t>::second;
    const auto most = std::ranges::max_element(fullness, {}, by_fullness);
    fullest = most->first;
    imbalance = most->second - std::ranges::min_element(fullness, {}, by_fullness)->second;
  }
  for (const auto& [number, rank] : now.ranks) {
    owned += rank.owned;
    const auto before = earlier.ranks.find(number);
    const bool has_baseline = has_same_ranks && before != earlier.ranks.end();
    recently_late[number] = has_baseline ? std::max(rank.late_seconds - before->second.late_seconds, 0.0) : 0;
  }
  largest_owner =
      rank_with_largest(now, 0, [](int, const RankMetrics& rank) { return static_cast<double>(rank.owned); });
  straggler = rank_with_largest(now, kMinDelay,
                                [&](int number, const RankMetrics&) { return recently_late.at(number); });
  if (!straggler)
    straggler =
        rank_with_largest(now, kMinDelay, [](int, const RankMetrics& rank) { return rank.late_seconds; });
}

std::string one_line(std::string_view text) {
  std::string line = printable(text);
  std::ranges::replace_if(line, [](char letter) { return letter == '\n' || letter == '\t'; }, ' ');
  return line;
}

}  // namespace gradkeel::top
