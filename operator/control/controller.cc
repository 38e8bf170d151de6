#include "operator/control/controller.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "common/crypto/crypto.h"
#include "common/log/log.h"

namespace gradkeel::control {
namespace {

constexpr kube::Resource kJobs{"/apis/gradkeel.io/v1alpha1", "trainingjobs"};
constexpr int kWorkers = 8;
constexpr int kPodsPerTurn = 64;  // then a large job goes to the back of the queue

std::shared_ptr<const Json> summarize_job(const Json& object) {
  auto job = std::make_shared<Json>(object);
  (*job)["metadata"].erase("managedFields");
  return job;
}

// The API server's answers to an object that is malformed, too large or invalid.
bool is_final(const kube::ApiError& error) {
  return error.code == 400 || error.code == 413 || error.code == 422;
}

void ignoring(std::initializer_list<int> codes, const auto& request) {
  try {
    request();
  } catch (const kube::ApiError& error) {
    if (std::ranges::find(codes, error.code) == codes.end()) throw;
  }
}

}  // namespace

Controller::Controller(kube::Client& client, const Json& sidecar_defaults,
                       std::optional<GpuAllocation> allocation)
    : client_(client),
      sidecar_defaults_(sidecar_defaults),
      events_(client, "gradkeel"),
      jobs_(summarize_job, [this](const Job& job) { queue_.add(kube::key_of(*job)); }),
      services_(summarize_child, [this](const Child& service) { queue_.add(service.owner_key); }),
      pods_(summarize_pod,
            [this](const Pod& pod) {
              queue_.add(pod.owner_key);
              if (!pod.held.gpus.empty()) allocator_.wake_waiting_jobs();
            }),
      allocator_(client, allocation, pods_, queue_) {
  watchers_.emplace_back(client, kJobs, "", jobs_);
  watchers_.emplace_back(client, kube::kServices, render::kJobLabel, services_);
  watchers_.emplace_back(client, kube::kPods, render::kJobLabel, pods_);
  for (int i = 0; i < kWorkers; ++i)
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

bool Controller::synced() const {
  return allocator_.synced() && std::ranges::all_of(watchers_, &kube::Watcher::synced);
}

void Controller::work(const std::stop_token& stop) {
  // Before then, a pod that is merely not listed yet would look deleted.
  while (!synced() && sleep_for(stop, 20ms)) {
  }
  std::call_once(restored_, [&] {
    for (const Job& job : jobs_.with_prefix("")) allocator_.restore(*job);
  });
  while (const std::optional<std::string> key = queue_.take(stop)) {
    bool succeeded = false;
    try {
      succeeded = reconcile(*key);
    } catch (const std::exception& error) {
      const auto* refusal = dynamic_cast<const kube::ApiError*>(&error);
      const bool outdated =
          refusal != nullptr && (refusal->code == kube::kConflict || refusal->code == kube::kNotFound);
      log::write(outdated ? log::Level::kDebug : log::Level::kWarning, cat(*key, ": ", error.what()));
    }
    queue_.finish(*key, succeeded);
  }
}

// False if it should be tried again later.
bool Controller::reconcile(const std::string& key) {
  const Job job = jobs_.find(key).value_or(nullptr);
  // Kubernetes removes a deleted job's children, through their owner references.
  if (!job || !at(*job, {"metadata", "deletionTimestamp"}).is_null()) {
    allocator_.release(key);
    return true;
  }

  Observed observed{.status = read_status(at(*job, {"status"}))};
  observe(*job, observed);
  std::unique_ptr<render::Blueprint> blueprint;
  try {
    blueprint = std::make_unique<render::Blueprint>(api::parse_job(job));
    blueprint->gpus = observed.status.gpus;
  } catch (const InvalidInput& error) {
    observed.refusal = {true, error.what()};
  }
  if (observed.status.finished()) {
    allocator_.release(key);
  } else if (blueprint) {
    allocator_.arrange(*blueprint, observed);
  }
  Decision decision = decide(blueprint.get(), observed);
  if (decision.create_service || !decision.create_pods.empty()) {
    observed.refusal = create_children(*blueprint, decision);
    observe(*job, observed);
    decision = decide(blueprint.get(), observed);
  }
  // The cause is stored before any pod is stopped, which would give it rivals.
  publish(*job, decision.status);
  end_pods(text_at(*job, {"metadata", "namespace"}), decision);
  return !observed.refusal || observed.refusal->final;
}

void Controller::observe(const Json& job, Observed& observed) const {
  const std::string name_space = text_at(job, {"metadata", "namespace"});
  const std::string uid = text_at(job, {"metadata", "uid"});
  const std::string base =
      cat(name_space, '/', render::Names(text_at(job, {"metadata", "name"}), name_space, uid).base());
  observed.has_service = services_.find(base).value_or(Child{}).owner_uid == uid;
  observed.pods = pods_.with_prefix(base);
  std::erase_if(observed.pods, [&](const Pod& pod) { return pod.owner_uid != uid; });
}

std::optional<Refusal> Controller::create_children(const render::Blueprint& blueprint,
                                                   const Decision& decision) {
  const api::TrainingJob& job = blueprint.job;
  try {
    if (decision.create_service) {
      ignoring({kube::kConflict}, [&] {
        client_.create(kube::kSecrets.path(job.name_space), render::secret(blueprint, crypto::new_secret()));
      });
      create(kube::kServices, render::service(blueprint), job.uid, services_);
    }
    for (const int worker : decision.create_pods | std::views::take(kPodsPerTurn)) {
      if (blueprint.allocation_of(worker) == GpuAllocation::kDra) {
        const Json claim = render::claim(blueprint, worker);
        if (allocator_.claims().find(kube::key_of(claim)).value_or(Claim{}).owner_uid != job.uid)
          create(kClaims, claim, job.uid, allocator_.claims());
      }
      create(kube::kPods, render::pod(blueprint, worker, sidecar_defaults_), job.uid, pods_);
    }
    return std::nullopt;
  } catch (const kube::ApiError& error) {
    return Refusal{is_final(error), error.what()};
  } catch (const Json::exception& error) {
    return Refusal{true,
                   cat("spec.template: a field is not of the type that a pod has there: ", error.what())};
  }
}

template <typename T>
void Controller::create(const kube::Resource& resource, const Json& object, const std::string& owner_uid,
                        kube::Cache<T>& cache) {
  const std::string name_space = text_at(object, {"metadata", "namespace"});
  try {
    cache.put_written(client_.create(resource.path(name_space), object));
  } catch (const kube::ApiError& error) {
    if (error.code != kube::kConflict) throw;
    // Ours, if the answer to an earlier request was lost. Anything else is never adopted.
    const Json existing = client_.get(resource.path(name_space, text_at(object, {"metadata", "name"})));
    if (summarize_child(existing).owner_uid != owner_uid) throw;
    cache.put_written(existing);
  }
}

void Controller::publish(const Json& job, const Status& status) {
  const Json& previous = at(job, {"status"});
  Json next = write_status(status, previous, kube::timestamp(kube::WallClock::now()));
  if (next == previous) return;
  const std::string message = text_at(next, {"message"});
  Json updated = job;
  updated["status"] = std::move(next);
  const std::string path =
      kJobs.path(text_at(job, {"metadata", "namespace"}), text_at(job, {"metadata", "name"}));
  jobs_.put_written(client_.replace(path + "/status", updated));

  if (status.reason == read_status(previous).reason) return;
  log::info(kube::key_of(job), ": ", status.reason, ": ", message);
  events_.record(job, status.phase == Phase::kFailed || status.reason == "Blocked", status.reason, message);
}

void Controller::end_pods(const std::string& name_space, const Decision& decision) {
  for (const Pod& pod : decision.stop_pods) {
    const Json patch = {{"metadata", {{"uid", pod.uid}}},
                        {"spec", {{"activeDeadlineSeconds", kStopDeadline}}}};
    ignoring({kube::kNotFound},
             [&] { pods_.put_written(client_.merge_patch(kube::kPods.path(name_space, pod.name), patch)); });
  }
  for (const Pod& pod : decision.delete_pods) {
    const Json options = {{"preconditions", {{"uid", pod.uid}}}};
    ignoring({kube::kNotFound}, [&] { client_.remove(kube::kPods.path(name_space, pod.name), options); });
  }
}

}  // namespace gradkeel::control
