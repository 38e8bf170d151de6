#include "operator/controller/controller.h"

#include <nlohmann/json.hpp>

#include "common/log/log.h"
#include "operator/controller/sidecar_image.h"
#include "operator/controller/stored_defaults.h"
#include "operator/decide/kueue.h"
#include "operator/decide/other_containers.h"
#include "operator/decide/shared_nodes.h"
#include "operator/decide/spec_edits.h"

namespace gradkeel::control {
namespace {

constexpr int kWorkers = 8;
constexpr auto kTrainingPollPeriod = 10s;
constexpr auto kCoordinatorPollPeriod = 2s;

Time present_time() { return std::chrono::floor<Seconds>(kube::WallClock::now()); }

Time creation_time(const Json& job) {
  return time_at(job, {"metadata", "creationTimestamp"}).value_or(Time());
}

std::string path_of(const Json& job) {
  return kube::kTrainingJobs.path(text_at(job, {"metadata", "namespace"}),
                                  text_at(job, {"metadata", "name"}));
}

Seconds start_timeout_of(const Json& job) {
  return Seconds(integer_at(job, {"spec", "startTimeoutSeconds"}, api::kDefaultStartTimeoutSeconds));
}

// The object has changed or gone since the cache last heard of it. That is routine, and a retry settles it.
bool follows_from_stale_cache(const std::exception& error) {
  using Kind = kube::ApiError::Kind;
  const auto* refusal = dynamic_cast<const kube::ApiError*>(&error);
  return refusal != nullptr && (refusal->kind == Kind::kConflict || refusal->kind == Kind::kAlreadyExists ||
                                refusal->kind == Kind::kNotFound);
}

// The type of the event for a job whose reason changes to this one.
std::optional<kube::EventType> event_for(Reason reason) {
  switch (reason) {
    case Reason::kBlocked:
    case Reason::kRankLate:
    case Reason::kRequeued:
    case Reason::kClusterTooSmall:
    case Reason::kPreempted:
    case Reason::kDeactivated:
    case Reason::kBackoffLimitExceeded:
    case Reason::kFatalExitCode:
    case Reason::kDeadlineExceeded:
    case Reason::kInvalid:
      return kube::EventType::kWarning;
    case Reason::kCreating:
    case Reason::kWaitingForGpus:
    case Reason::kWaitingForPods:
    case Reason::kScheduling:
    case Reason::kStarting:
    case Reason::kRunning:
    case Reason::kSuspended:
    case Reason::kResumed:
    case Reason::kSucceeded:
      return kube::EventType::kNormal;
    case Reason::kNone:
    case Reason::kStopping:
    case Reason::kRestarting:
      break;  // the failure and the restart have events of their own
  }
  return std::nullopt;
}

int gpus_in_use(const render::ResolvedJob* resolved, const std::vector<Pod>& pods) {
  if (resolved == nullptr) return 0;
  int gpus = 0;
  const auto count = [&](const Pod* pod, int worker) {
    if (pod == nullptr || pod->ended || pod->node.empty() || worker < 0 ||
        worker >= std::ssize(resolved->layout.workers))
      return;
    if (const api::Worker& asked = resolved->layout.workers[worker]; asked.uses_gpus()) gpus += asked.ranks();
  };
  if (resolved->job.restarts_in_place) {
    // A pod's name does not say which worker it is.
    for (int worker = 0; const Pod* pod : by_worker(*resolved, pods)) count(pod, worker++);
  } else {
    for (const Pod& pod : pods) count(&pod, pod.worker);
  }
  return gpus;
}

}  // namespace

Controller::Controller(kube::Client& client, const Settings& settings, kube::WorkQueue& queue,
                       Metrics& metrics)
    : client_(client),
      settings_(settings),
      queue_(queue),
      metrics_(metrics),
      events_(client, "gradkeel"),
      spec_warnings_(events_),
      jobs_(summarize_job,
            [this](const StoredJob& job) {
              if (job.is_new) allocator_.note_arrival(job.key, job.uid, job.version);
              queue_.add(job.key);
            }),
      services_(summarize_child, [this](const Child& service) { queue_.add(service.owner_key); }),
      pods_(summarize_pod,
            [this](const Pod& pod) {
              queue_.add(pod.owner_key);
              allocator_.note_change(pod);
            }),
      allocator_(client, settings.allocation, settings.name_space, pods_, queue_),
      children_(client, settings, services_, pods_, allocator_.claims()),
      ports_(settings.host_ports),
      pod_events_(client),
      training_(training_question(kTrainingPollPeriod), [this](const std::string& key) { queue_.add(key); }),
      coordinators_(coordinator_question(kCoordinatorPollPeriod),
                    [this](const std::string& key) { queue_.add(key); }) {
  watchers_.emplace_back(client, kube::kTrainingJobs, "", jobs_, settings.name_space);
  watchers_.emplace_back(client, kube::kServices, render::kJobLabel, services_, settings.name_space);
  watchers_.emplace_back(client, kube::kPods, render::kJobLabel, pods_, settings.name_space);
  for (int i = 0; i < kWorkers; ++i)
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

bool Controller::synced() const {
  return allocator_.synced() && std::ranges::all_of(watchers_, &kube::Watcher::synced);
}

Controller::StoredJob Controller::summarize_job(const Json& object) {
  Json job = Json::object();
  for (const char* field : {"apiVersion", "kind", "spec", "status"}) job[field] = at(object, {field});
  for (const char* field : {"name", "namespace", "uid", "generation", "resourceVersion", "creationTimestamp",
                            "deletionTimestamp", "labels"})
    job["metadata"][field] = at(object, {"metadata", field});
  StoredJob stored{kube::key_of(object), text_at(object, {"metadata", "uid"}), to_text(job),
                   static_cast<int64_t>(kube::version_of(object)), at(object, {"status", "phase"}).is_null()};
  stored.text.shrink_to_fit();
  return stored;
}

void Controller::work(const std::stop_token& stop) {
  // Before then, a pod that is merely not listed yet would look deleted.
  while (!synced() && sleep_for(stop, 20ms)) {
  }
  std::call_once(restored_, [&] {
    for (const StoredJob& job : jobs_.with_prefix(""))
      restore(*with_stored_defaults(std::make_shared<const Json>(parse_json(job.text, "a job"))));
  });
  while (const std::optional<std::string> key = queue_.take(stop)) {
    using Result = Metrics::Result;
    const Clock::time_point began = Clock::now();
    Result result = Result::kError;
    Deadline again = kNever;
    try {
      const Outcome outcome = reconcile(*key);
      result = outcome.blocked ? Result::kBlocked : Result::kSuccess;
      if (outcome.next_reconcile) again = Clock::now() + (*outcome.next_reconcile - kube::WallClock::now());
    } catch (const std::exception& error) {
      allocator_.note_seen(*key);  // one job that cannot be read must not hold up all others
      if (follows_from_stale_cache(error)) result = Result::kConflict;
      log::write(result == Result::kConflict ? log::Level::kDebug : log::Level::kWarning,
                 cat(*key, ": ", error.what()));
    }
    metrics_.count_reconcile(result, Clock::now() - began);
    queue_.finish(*key, result == Result::kSuccess, again);
  }
}

// Rebuilds the retry order and host ports from a stored status, and makes admission wait for the job. That is
// done for every job before any is reconciled, so that nothing is handed out twice or out of turn.
void Controller::restore(const Json& job) {
  const std::string key = kube::key_of(job);
  const Status status = read_status(at(job, {"status"}));
  if (status.finished()) return;
  allocator_.expect(key);
  retry_order_.update(key, creation_time(job), start_timeout_of(job), status, present_time());
  if (status.host_ports) ports_.record(key, *status.host_ports);
}

Controller::Outcome Controller::reconcile(const std::string& key) {
  const std::optional<StoredJob> stored = jobs_.find(key);
  auto own = std::make_shared<const Json>(stored ? parse_json(stored->text, "a job") : Json());
  // Kubernetes removes a deleted job's children, through their owner references.
  if (!stored || !at(*own, {"metadata", "deletionTimestamp"}).is_null()) {
    release(key);
    metrics_.forget_job(key);
    return {};
  }

  if (Json written = store_defaults(client_, children_, *own, settings_.job_defaults); !written.is_null()) {
    jobs_.put_written(written);
    own = std::make_shared<const Json>(std::move(written));
  }
  const std::shared_ptr<const Json> job = with_stored_defaults(own);

  Observed observed{.status = read_status(at(*job, {"status"})), .now = present_time()};
  if (const int64_t seconds = integer_at(*job, {"spec", "ttlSecondsAfterFinished"}, -1); seconds >= 0)
    observed.time_to_live = Seconds(seconds);
  const kube::Watcher& pod_watcher = watchers_.back();
  const uint64_t sequence = pod_watcher.list_sequence();
  children_.observe(*job, observed);
  // While pods are being listed again, deletions are not known yet, and a pod that failed could be taken for
  // the cause in place of one that was deleted.
  if (sequence % 2 == 1 || sequence != pod_watcher.list_sequence())
    return {.next_reconcile = observed.now + 1s};
  follow_spec(*job, observed);
  observed.lost_nodes = allocator_.lost_nodes(observed.pods);
  std::unique_ptr<render::ResolvedJob> resolved;
  std::optional<Time> next_event_lookup;
  if (observed.status.finished()) {
    release(key);
  } else {
    resolved = prepare(job, observed);
    allocator_.note_seen(key);
    if (observed.gpus.is_undecided) return {};
    if (observed.refusal) name_defaults(own, nullptr, children_, *observed.refusal);
    name_default_class(*own, observed.gpus);
    if (resolved) spec_warnings_.report(resolved->job, observed.status.gpus, resolved->sidecar_may_be_older);
    if (resolved) {
      next_event_lookup = pod_events_.find_obstacles(key, *resolved, observed);
      pod_events_.find_deactivation(*resolved, observed);
    }
    poll_sidecars(key, observed);
  }

  Decision decision = decide(resolved.get(), observed);
  if (resolved) observed.secret = children_.look_for_secret(*resolved, observed, decision);
  if (observed.secret == SecretState::kDeleted) decision = decide(resolved.get(), observed);
  if (decision.create_next_secret || decision.create_service || !decision.create_pods.empty() ||
      decision.give_members) {
    if (const auto& give = decision.give_members)
      observed.list_refusal = children_.give_members(resolved->job.name_space, give->first, give->second);
    if (!decision.create_pods.empty()) keep_sidecar_image(client_, settings_, observed, *resolved);
    observed.refusal = children_.create(*resolved, observed, decision);
    // The status names only a Secret that has been made.
    if (observed.refusal) observed.secret = SecretState::kUnknown;
    if (observed.refusal && !decision.create_pods.empty())
      name_defaults(own, resolved.get(), children_, *observed.refusal);
    children_.observe(*job, observed);
    decision = decide(resolved.get(), observed);
  }
  // The status is stored before any pod is ended. Otherwise the failures of the stopped pods could be taken
  // for the cause, and the operator's own deletions for a disruption.
  store_status(*job, observed.status, decision);
  if (decision.status.phase == Phase::kRunning && observed.status.phase != Phase::kRunning) {
    if (const auto warning = shared_node_warning(*resolved, observed.pods))
      events_.record_once(*job, kube::EventType::kWarning, "WorkersShareNode", *warning);
  }
  metrics_.set_job(key, decision.status, gpus_in_use(resolved.get(), observed.pods));
  if (decision.delete_job) {
    // Unless it has changed: its time to live may just have been extended.
    const Json& metadata = at(*job, {"metadata"});
    client_.remove(
        path_of(*job),
        {{"preconditions", {{"uid", metadata["uid"]}, {"resourceVersion", metadata["resourceVersion"]}}}});
  }
  children_.stop_and_delete(text_at(*job, {"metadata", "namespace"}), decision);
  if (const auto stopped = describe_stopped_containers(decision))
    events_.record_once(*job, kube::EventType::kWarning, "ContainerStopped", *stopped);
  if (next_event_lookup) decision.reconcile_by(*next_event_lookup);
  return {(observed.refusal && !observed.refusal->final) || observed.list_refusal, decision.next_reconcile};
}

// Parses an unfinished job, and asks for its GPUs, host ports and turn. Null if the job is invalid.
std::unique_ptr<render::ResolvedJob> Controller::prepare(const std::shared_ptr<const Json>& job,
                                                         Observed& observed) {
  const std::string key = kube::key_of(*job);
  const Status& status = observed.status;
  try {
    auto resolved = std::make_unique<render::ResolvedJob>(api::parse_job(job));
    resolved->scrape_annotations = settings_.scrape_annotations;
    resolved->direct_runtime_class = settings_.direct_runtime_class;
    resolved->sidecar_may_be_older = settings_.sidecar_may_be_older;
    apply_status(*resolved, status);
    resolved->executed_seconds = executed_seconds(resolved->job, status, observed.now);
    observed.retry_priority =
        retry_order_.update(key, creation_time(*job), start_timeout_of(*job), status, observed.now);
    if (status.requeued || status.phase == Phase::kSuspended ||
        (resolved->job.suspend && !status.has_gpus())) {
      allocator_.release(key);
      ports_.release(key);
      return resolved;
    }
    allocator_.allocate(*resolved, creation_time(*job), observed);
    if (status.host_ports) {
      ports_.record(key, *status.host_ports);
    } else if (const int needed = resolved->ports.needed(); needed > 0) {
      observed.host_ports = ports_.offer(key, needed);
    }
    return resolved;
  } catch (const InvalidInput& error) {
    observed.refusal = {true, error.what()};
    return nullptr;
  }
}

void Controller::poll_sidecars(const std::string& key, Observed& observed) {
  const Status& status = observed.status;
  const auto find_listening = [&](const auto& matches) {
    const auto pod = std::ranges::find_if(
        observed.pods, [&](const Pod& each) { return !each.sidecar_address.empty() && matches(each); });
    return pod == observed.pods.end() ? nullptr : &*pod;
  };
  const Pod* first = find_listening([&](const Pod& pod) {
    return status.in_place ? pod.name == status.in_place->coordinator : pod.attempt == status.attempt;
  });
  // Any sidecar knows who is late, but only that of rank 0 knows the progress.
  const Pod* with_rank_0 = find_listening(
      [&](const Pod& pod) { return !status.in_place && pod.attempt == status.attempt && pod.worker == 0; });
  // First, since that pod may have just ended.
  observed.progress = training_.known(key).progress;
  if (status.phase == Phase::kRunning && first != nullptr) {
    observed.late_ranks = training_.watch(with_rank_0 != nullptr ? *with_rank_0 : *first).late_ranks;
  } else {
    training_.forget(key);
  }
  if (!status.in_place || first == nullptr) return coordinators_.forget(key);
  observed.coordinator = coordinators_.watch(*first, witness_among(observed.pods, *status.in_place, *first));
}

void Controller::release(const std::string& key) {
  allocator_.release(key);
  retry_order_.forget(key);
  ports_.release(key);
  pod_events_.forget(key);
  training_.forget(key);
  coordinators_.forget(key);
  spec_warnings_.forget(key);
}

// The write names the job's version, so a decision from an outdated status is never stored.
void Controller::store_status(const Json& job, const Status& before, const Decision& decision) {
  if (decision.delete_job) return;
  const Status& status = decision.status;
  const Json& previous = at(job, {"status"});
  Json updated = {{"status", write_status(status, previous, kube::timestamp(kube::WallClock::now()))}};
  if (before.finished()) {
    // The rest of a finished job's status stays as it is, whichever release wrote it.
    const Json fresh = std::exchange(updated["status"], previous);
    for (const char* field : {"observedGeneration", "conditions", "message", "progress"}) {
      if (fresh.contains(field)) updated["status"][field] = fresh[field];
    }
  }
  if (updated["status"] == previous) return;
  for (const char* field : {"apiVersion", "kind", "metadata"}) updated[field] = job[field];
  jobs_.put_written(client_.replace(path_of(job) + "/status", updated));

  using enum kube::EventType;
  for (const JobEvent& event : decision.events)
    record_event(job, event.is_warning ? kWarning : kNormal, event.reason, fit_to_store(event.message));
  // In place, failures and restarts are among those, since one write may record several.
  const bool recreates = !status.in_place;
  const auto& failure = status.last_failure;
  const auto& earlier = before.last_failure;
  if (recreates && failure &&
      (!earlier || earlier->attempt != failure->attempt || earlier->kind != failure->kind))
    record_event(job, kWarning, name_of(failure->kind),
                 text_at(updated, {"status", "lastFailure", "message"}));
  if (recreates && status.restarts() != before.restarts()) {
    record_event(job, kNormal, name_of(Reason::kRestarting),
                 cat("replacing every pod, as attempt ", status.attempt));
  } else if (const std::optional<kube::EventType> type = event_for(status.reason);
             type && status.reason != before.reason) {
    record_event(job, *type, name_of(status.reason), text_at(updated, {"status", "message"}));
  }
}

void Controller::record_event(const Json& job, kube::EventType type, std::string_view reason,
                              const std::string& message) {
  // On one line, so that a job's output cannot pass for lines of this log.
  log::info(kube::key_of(job), ": ", reason, ": ", join(split(message, '\n'), " | "));
  events_.record(job, type, reason, message);
}

}  // namespace gradkeel::control
