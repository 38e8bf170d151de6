// The output of `gradkeel top -o json`.
#include <nlohmann/json.hpp>

#include "cli/top/screen.h"
#include "common/text/text.h"

namespace gradkeel::top {
namespace {

Json or_null(const auto& value) { return value ? Json(*value) : Json(); }

Json rank_as_json(int number, const RankMetrics& rank, const Summary& summary) {
  Json holders;
  for (size_t holder = 0; holder < kHolders.size(); ++holder)
    holders[kHolders.at(holder)] = rank.held.at(holder);
  Json links = Json::array();
  for (const auto& [source, by_peer] : {std::pair{"hardware", &rank.links}, {"nccl", &rank.nccl_links}}) {
    for (const auto& [peer, link] : *by_peer)
      links.push_back({{"peer", peer}, {"link", link}, {"source", source}});
  }
  return {{"rank", number},
          {"node", rank.node},
          {"kind", rank.on_gpu ? "gpu" : "cpu"},
          {"gpu", or_null(parse_integer(rank.gpu))},
          {"uuid", rank.uuid.empty() ? Json() : Json(rank.uuid)},
          {"memory",
           {{"used", or_null(rank.used)},
            {"free", or_null(rank.free())},
            {"peak", rank.peak},
            {"total", rank.total},
            {"holders", std::move(holders)}}},
          {"ownedBytes", rank.owned},
          {"waitingSeconds", rank.waiting_seconds},
          {"lateSeconds", rank.late_seconds},
          {"recentLateSeconds", summary.recently_late.at(number)},
          {"links", std::move(links)}};
}

Json calls_as_json(const std::map<std::string, CallTotals>& by_op) {
  Json all = Json::object();
  for (const auto& [op, calls] : by_op)
    all[op] = {{"calls", calls.count}, {"seconds", calls.seconds}, {"bytes", calls.bytes}};
  return all;
}

Json in_place_as_json(const InPlaceMetrics& job, const Summary& summary) {
  return {{"attempt", job.attempt},
          {"worldSize", job.world_size},
          {"restartsByCause", job.restarts},
          {"meanRestartSeconds",
           job.timed_restarts >= 1 ? Json(job.restart_seconds / job.timed_restarts) : Json()},
          {"trainingSeconds", job.training_seconds},
          {"recentTrainingShare", or_null(summary.training_share)},
          {"standbyBytes", job.standby_bytes}};
}

Json snapshots_as_json(const SnapshotTotals& job) {
  Json checkpointers = Json::array();
  for (const auto& [name, pods] : job.newest_in_pods) {
    Json entry{{"name", name}};
    for (const std::string_view place : kSavePlaces) {
      const std::optional<NewestSave> save = job.newest(name, place);
      entry[place] = save ? Json{{"step", save->step}, {"ageSeconds", save->age_seconds}} : Json();
    }
    checkpointers.push_back(std::move(entry));
  }
  return {{"ownBytes", job.own_bytes},
          {"copyBytes", job.copy_bytes},
          {"largestPodBytes", job.largest_pod_bytes},
          {"checkpointers", std::move(checkpointers)},
          {"saves", job.saves},
          {"meanSaveSeconds", job.saves >= 1 ? Json(job.save_seconds / job.saves) : Json()},
          {"skippedSaves", job.skipped_saves},
          {"failuresByPlace", job.failures},
          {"restoresByPlace", job.restores}};
}

Json progress_as_json(const Progress& progress) {
  return {{"step", progress.step},
          {"total", progress.total > 0 ? Json(progress.total) : Json()},
          {"loss", progress.loss.empty() ? Json() : Json(progress.loss)},
          {"secondsPerStep", progress.seconds_per_step > 0 ? Json(progress.seconds_per_step) : Json()},
          {"secondsLeft", or_null(progress.seconds_left())}};
}

}  // namespace

Json as_json(const JobMetrics& job, const Summary& summary) {
  Json ranks = Json::array();
  for (const auto& [number, rank] : job.ranks) ranks.push_back(rank_as_json(number, rank, summary));
  return {{"name", job.name},
          {"place", job.place},
          {"phase", job.phase},
          {"message", job.message},
          {"progress", job.progress ? progress_as_json(*job.progress) : Json()},
          {"fullestRank", or_null(summary.fullest)},
          {"imbalanceBytes", summary.imbalance},
          {"stragglerRank", or_null(summary.straggler)},
          {"ranks", std::move(ranks)},
          {"collectives", calls_as_json(summary.calls)},
          {"recentCollectives", calls_as_json(summary.recent_calls)},
          {"recentSeconds", summary.recent_seconds},
          {"inPlace", job.in_place ? in_place_as_json(*job.in_place, summary) : Json()},
          {"snapshots", job.snapshots ? snapshots_as_json(*job.snapshots) : Json()},
          {"pendingPods", job.pending},
          {"silentWorkers", job.unreachable}};
}

}  // namespace gradkeel::top
