#include "sidecar/telemetry/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <map>

#include "common/text.h"
#include "sidecar/telemetry/memory.h"

namespace gradkeel {
namespace {

prometheus::Histogram::BucketBoundaries duration_buckets() {
  return {25e-6, 100e-6, 250e-6, 1e-3, 2.5e-3, 10e-3, 25e-3, 0.1, 0.25, 1, 2.5, 10, 60, 600};
}

void set_gauge(prometheus::Family<prometheus::Gauge>& family, const prometheus::Labels& labels,
               uint64_t bytes) {
  family.Add(labels).Set(static_cast<double>(bytes));
}

}  // namespace

struct Metrics::Impl {
  struct Rank {
    Fd status_file;
    std::shared_ptr<const Region> region;
    uint64_t limit = 0;
    uint64_t peak = 0;
  };
  struct Series {
    prometheus::Histogram* duration = nullptr;
    prometheus::Counter* bytes = nullptr;
  };

  prometheus::Labels labels(int rank, prometheus::Labels more = {}) const {
    more.insert({{"training_job", training_job},
                 {"rank", cat(rank)},
                 {"node", node},
                 {"kind", "cpu"},
                 {"gpu", ""},
                 {"uuid", ""}});
    return more;
  }

  // Memory is read at each scrape into a registry of its own, so that no series outlives its process.
  std::vector<prometheus::MetricFamily> collect_memory() {
    prometheus::Registry fresh;
    const auto gauge = [&](const char* name, const char* help) -> auto& {
      return prometheus::BuildGauge().Name(name).Help(help).Register(fresh);
    };
    auto& used =
        gauge("gradkeel_device_memory_used_bytes", "Memory in use: for a CPU rank, its resident set.");
    auto& peak = gauge("gradkeel_device_memory_peak_bytes", "The most memory that has been in use.");
    auto& total = gauge("gradkeel_device_memory_total_bytes",
                        "Memory available: for a CPU rank, its container's limit.");
    auto& held = gauge("gradkeel_device_memory_bytes", "Memory in use, by holder.");
    for (auto& [number, rank] : ranks) {
      if (const auto memory = read_process_memory(rank.status_file.get())) {
        const uint64_t buffers = std::min(rank.region->resident_bytes(), memory->resident);
        rank.peak = std::max(rank.peak, memory->peak);
        set_gauge(used, labels(number), memory->resident);
        set_gauge(held, labels(number, {{"holder", "aggregation"}}), buffers);
        set_gauge(held, labels(number, {{"holder", "trainer"}}), memory->resident - buffers);
      }
      set_gauge(peak, labels(number), rank.peak);
      set_gauge(total, labels(number), rank.limit);
    }
    return fresh.Collect();
  }

  std::string training_job;
  std::string node;
  std::mutex ranks_mutex;
  std::map<int, Rank> ranks;

  prometheus::Registry registry;
  prometheus::Family<prometheus::Histogram>& durations =
      prometheus::BuildHistogram()
          .Name("gradkeel_collective_duration_seconds")
          .Help("Time from a rank's call to its result, waiting for other ranks included.")
          .Register(registry);
  prometheus::Family<prometheus::Counter>& volumes =
      prometheus::BuildCounter()
          .Name("gradkeel_collective_bytes_total")
          .Help("Bytes of a rank's own part of its collectives.")
          .Register(registry);
  std::mutex series_mutex;
  std::map<std::pair<int, Op>, Series> series;
};

Metrics::Metrics(std::string training_job, std::string node) : impl_(std::make_unique<Impl>()) {
  impl_->training_job = std::move(training_job);
  impl_->node = std::move(node);
}

Metrics::~Metrics() = default;

void Metrics::watch_rank(int rank, Fd status_file, uint64_t memory_limit,
                         std::shared_ptr<const Region> region) {
  const uint64_t peak = read_process_memory(status_file.get()).value_or(ProcessMemory{}).peak;
  const std::scoped_lock lock(impl_->ranks_mutex);
  impl_->ranks[rank] = {std::move(status_file), std::move(region), memory_limit, peak};
}

void Metrics::forget_rank(int rank) {
  const std::scoped_lock lock(impl_->ranks_mutex);
  impl_->ranks[rank].status_file = Fd();
  impl_->ranks[rank].region.reset();
}

void Metrics::record(int rank, Op op, uint64_t bytes, Clock::duration duration) {
  const std::scoped_lock lock(impl_->series_mutex);
  Impl::Series& series = impl_->series[{rank, op}];
  if (series.bytes == nullptr) {
    const prometheus::Labels labels = impl_->labels(rank, {{"op", std::string(name_of(op))}});
    series = {&impl_->durations.Add(labels, duration_buckets()), &impl_->volumes.Add(labels)};
  }
  series.duration->Observe(std::chrono::duration<double>(duration).count());
  series.bytes->Increment(static_cast<double>(bytes));
}

std::string Metrics::scrape() {
  const prometheus::TextSerializer serializer;
  const std::scoped_lock lock(impl_->ranks_mutex);
  return serializer.Serialize(impl_->collect_memory()) + serializer.Serialize(impl_->registry.Collect());
}

}  // namespace gradkeel
