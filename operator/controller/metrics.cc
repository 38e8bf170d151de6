#include "operator/controller/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <mutex>

namespace gradkeel::control {

struct JobFigures {
  Phase phase{};
  int gpus = 0;
  std::map<std::string, int> restarts;
  bool is_in_line = false;
  int preemptions = 0;
};

namespace {

constexpr std::array kResultNames{"success", "blocked", "conflict", "error"};

prometheus::Family<prometheus::Gauge>& gauges(prometheus::Registry& registry, const char* name,
                                              const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

void add_jobs(const std::map<std::string, JobFigures>& jobs, prometheus::Registry& registry) {
  auto& phases = gauges(registry, "gradkeel_operator_jobs", "TrainingJobs in each phase");
  auto& gpus = gauges(registry, "gradkeel_operator_job_gpus",
                      "GPUs of a job's pods that have a node and have not ended");
  auto& restarts = prometheus::BuildCounter()
                       .Name("gradkeel_operator_restarts_total")
                       .Help("Restarts of a job")
                       .Register(registry);
  auto& in_line =
      gauges(registry, "gradkeel_operator_jobs_in_line", "TrainingJobs that wait in line for GPUs");
  auto& preemptions = prometheus::BuildCounter()
                          .Name("gradkeel_operator_preemptions_total")
                          .Help("Times that a job has given up all its pods for one of higher priority")
                          .Register(registry);
  std::map<std::string, std::array<int, kPhaseNames.size()>> counts;
  for (const auto& [key, job] : jobs) {
    const std::string name_space = key.substr(0, key.find('/'));
    const std::string name = key.substr(name_space.size() + 1);
    ++counts[name_space].at(static_cast<size_t>(job.phase));
    gpus.Add({{"namespace", name_space}, {"training_job", name}}).Set(job.gpus);
    in_line.Add({{"namespace", name_space}}).Increment(job.is_in_line ? 1 : 0);
    if (job.preemptions > 0)
      preemptions.Add({{"namespace", name_space}, {"training_job", name}}).Increment(job.preemptions);
    for (const auto& [cause, count] : job.restarts)
      restarts.Add({{"namespace", name_space}, {"training_job", name}, {"cause", cause}}).Increment(count);
  }
  for (const auto& [name_space, count] : counts) {
    for (size_t phase = 0; phase < count.size(); ++phase)
      phases.Add({{"namespace", name_space}, {"phase", std::string(kPhaseNames.at(phase))}})
          .Set(count.at(phase));
  }
}

}  // namespace

struct Metrics::Impl {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& reconciles = prometheus::BuildCounter()
                                                            .Name("gradkeel_operator_reconciles_total")
                                                            .Help("Reconciles of a job, by how they ended")
                                                            .Register(registry);
  prometheus::Histogram& duration =
      prometheus::BuildHistogram()
          .Name("gradkeel_operator_reconcile_duration_seconds")
          .Help("How long a reconcile takes, with its requests to the API server")
          .Register(registry)
          .Add({}, prometheus::Histogram::BucketBoundaries{.0001, .001, .005, .01, .025, .05, .1, .25, .5, 1,
                                                           2.5, 10});
  std::mutex mutex;
  std::map<std::string, JobFigures> jobs;
};

Metrics::Metrics() : impl_(std::make_unique<Impl>()) {
  for (const char* result : kResultNames) impl_->reconciles.Add({{"result", result}});
}

Metrics::~Metrics() = default;

void Metrics::set_job(const std::string& key, const Status& status, int gpus) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->jobs[key] = {status.phase, gpus, status.restarts_by_cause, status.queue.position > 0,
                      status.queue.preemptions};
}

void Metrics::forget_job(const std::string& key) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->jobs.erase(key);
}

void Metrics::count_reconcile(Result result, Clock::duration took) {
  impl_->reconciles.Add({{"result", kResultNames.at(static_cast<size_t>(result))}}).Increment();
  impl_->duration.Observe(std::chrono::duration<double>(took).count());
}

std::string Metrics::scrape(bool leader, size_t queue_depth) const {
  prometheus::Registry present;
  gauges(present, "gradkeel_operator_leader", "1 on the replica that leads").Add({}).Set(leader ? 1 : 0);
  gauges(present, "gradkeel_operator_queue_depth", "Jobs that wait for a reconcile")
      .Add({})
      .Set(static_cast<double>(queue_depth));
  std::unique_lock lock(impl_->mutex);
  add_jobs(impl_->jobs, present);
  lock.unlock();
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(present.Collect()) + serializer.Serialize(impl_->registry.Collect());
}

}  // namespace gradkeel::control
