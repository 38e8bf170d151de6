#include "sidecar/telemetry/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <utility>

#include "common/text/text.h"
#include "sidecar/telemetry/gpu_memory.h"
#include "sidecar/telemetry/progress_metrics.h"
#include "sidecar/telemetry/restart_metrics.h"
#include "sidecar/telemetry/snapshot_metrics.h"

namespace gradkeel {
namespace {

prometheus::Histogram::BucketBoundaries duration_buckets() {
  prometheus::Histogram::BucketBoundaries bounds;
  for (const std::chrono::duration<double> bound : kDurationBuckets) bounds.push_back(bound.count());
  return bounds;
}

void set_gauge(prometheus::Family<prometheus::Gauge>& family, const prometheus::Labels& labels,
               uint64_t bytes) {
  family.Add(labels).Set(static_cast<double>(bytes));
}

struct ProcessMemory {
  uint64_t resident = 0;
  uint64_t peak = 0;
};

// Reads afresh the open /proc/PID/status that a rank passed to its sidecar. Empty once the process has ended.
std::optional<ProcessMemory> read_process_memory(int status_file) {
  std::string status(16384, '\0');
  const ssize_t size = ::pread(status_file, status.data(), status.size(), 0);
  if (size <= 0) return std::nullopt;
  status.resize(size);
  const auto resident = kibibyte_field(status, "VmRSS:");
  const auto peak = kibibyte_field(status, "VmHWM:");
  if (!resident || !peak) return std::nullopt;
  return ProcessMemory{*resident, *peak};
}

}  // namespace

struct Metrics::Impl {
  struct Rank {
    Fd status_file;
    std::shared_ptr<const Region> region;
    uint64_t limit = 0;
    uint64_t peak = 0;
    TotalsReader totals;
    uint64_t late_nanoseconds = 0;
  };
  struct Series {
    prometheus::Histogram* duration = nullptr;
    prometheus::Counter* bytes = nullptr;
  };

  using Pair = std::pair<int, int>;  // a rank and its peer

  Impl(std::string job_name, std::string node_name, WorkerGpus worker_gpus)
      : training_job(std::move(job_name)), node(std::move(node_name)), gpus(std::move(worker_gpus)) {}

  const gpu::Device* device_of(int rank) const {
    const int local = rank - gpus.first_rank;
    return local >= 0 && std::cmp_less(local, gpus.devices.size()) ? &gpus.devices[local] : nullptr;
  }

  prometheus::Labels labels(int rank, prometheus::Labels more = {}) const {
    const gpu::Device* device = device_of(rank);
    const bool has_index = device != nullptr && device->index != gpu::kUnknownIndex;
    more.insert({{"training_job", training_job},
                 {"rank", cat(rank)},
                 {"node", node},
                 {"kind", device != nullptr ? "gpu" : "cpu"},
                 {"gpu", has_index ? cat(device->index) : ""},
                 {"uuid", device != nullptr ? device->uuid : ""}});
    return more;
  }

  const Series& series_of(int rank, Op op) {
    Series& found = series[{rank, op}];
    if (found.bytes == nullptr) {
      const prometheus::Labels all = labels(rank, {{"op", std::string(name_of(op))}});
      found = {&durations.Add(all, duration_buckets()), &volumes.Add(all)};
    }
    return found;
  }

  // The bytes that the sidecar has allocated for all the ranks on that GPU.
  uint64_t buffers_on(const gpu::Device& device) const {
    uint64_t sum = 0;
    for (const auto& [rank, bytes] : device_buffers) {
      if (device_of(rank)->uuid == device.uuid)
        sum += bytes + (store_usage.contains(rank) ? store_usage.at(rank).on_gpu : 0);
    }
    return sum;
  }

  // NCCL does not say what carries a peer-to-peer connection, and NVML may not see another worker's GPU.
  std::string_view nccl_link(const Pair& pair, std::string_view transport) const {
    if (transport.starts_with("SHM")) return "shm";
    if (!transport.starts_with("P2P")) return "net";
    const auto found = hardware_links.find({pair.first - gpus.first_rank, pair.second - gpus.first_rank});
    const bool known = found != hardware_links.end() && found->second != gpu::Link::kHostMemory;
    return known ? gpu::name_of(found->second) : "p2p";
  }

  // In the order of the ranks. The driver can hang, so no lock is held while it is asked.
  std::vector<GpuMemorySampler::Reading> read_gpus() {
    std::vector<GpuMemorySampler::Reading> readings;
    for (const gpu::Device& device : gpus.devices) {
      std::unique_lock lock(ranks_mutex);
      const uint64_t buffers = buffers_on(device);
      lock.unlock();
      const auto reading = gpu_sampler->read(device, buffers);
      if (!reading) break;
      readings.push_back(*reading);
    }
    return readings;
  }

  // Ends every series that has a rank's number. The caller holds both locks.
  void drop_ranks() {
    ranks.clear();
    for (const auto& [key, entry] : std::exchange(series, {})) {
      durations.Remove(entry.duration);
      volumes.Remove(entry.bytes);
    }
    for (const auto& [rank, counter] : std::exchange(lateness, {})) delays.Remove(counter);
  }

  // These are read at each scrape into a registry of their own, so that no series outlives what it describes.
  std::vector<prometheus::MetricFamily> collect_gauges(
      const std::vector<GpuMemorySampler::Reading>& readings) {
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
    auto& owned =
        gauge("gradkeel_aggregation_owned_bytes", "Store values and optimizer state that the rank owns.");
    auto& waits =
        gauge("gradkeel_rank_waiting_seconds", "How long the rank's present wait for others has lasted.");
    for (auto& [number, rank] : ranks) {
      waits.Add(labels(number)).Set(std::chrono::duration<double>(waiting[number]).count());
      store_usage.try_emplace(number);
      if (device_of(number) != nullptr) continue;
      if (const auto memory = read_process_memory(rank.status_file.get())) {
        const uint64_t buffers =
            std::min(rank.region->resident_bytes() + store_usage[number].on_host, memory->resident);
        rank.peak = std::max(rank.peak, memory->peak);
        set_gauge(used, labels(number), memory->resident);
        set_gauge(held, labels(number, {{"holder", "aggregation"}}), buffers);
        set_gauge(held, labels(number, {{"holder", "trainer"}}), memory->resident - buffers);
      }
      set_gauge(peak, labels(number), rank.peak);
      set_gauge(total, labels(number), rank.limit);
    }
    // A rank on its framework's own group may own bytes and never have joined.
    for (const auto& [number, usage] : store_usage) set_gauge(owned, labels(number), usage.owned);
    for (int rank = gpus.first_rank; const GpuMemorySampler::Reading& reading : readings) {
      if (const auto& holders = reading.holders) {
        set_gauge(used, labels(rank), reading.memory.used);
        set_gauge(held, labels(rank, {{"holder", "trainer"}}), holders->trainer);
        set_gauge(held, labels(rank, {{"holder", "aggregation"}}), holders->aggregation);
        set_gauge(held, labels(rank, {{"holder", "sidecar"}}), holders->sidecar);
        set_gauge(held, labels(rank, {{"holder", "other"}}), holders->other);
      }
      set_gauge(peak, labels(rank), reading.peak);
      set_gauge(total, labels(rank), reading.memory.total);
      ++rank;
    }

    auto& links = gauge("gradkeel_peer_link_info",
                        "What joins two ranks: the hardware's capability, or NCCL's reported choice.");
    const auto add_link = [&](const Pair& pair, std::string_view link, const char* source) {
      set_gauge(links,
                labels(pair.first, {{"peer", cat(pair.second)}, {"link", cat(link)}, {"source", source}}), 1);
    };
    for (const auto& [pair, link] : hardware_links)
      add_link({gpus.first_rank + pair.first, gpus.first_rank + pair.second}, gpu::name_of(link), "hardware");
    for (const auto& [pair, transport] : nccl_transports) add_link(pair, nccl_link(pair, transport), "nccl");
    return fresh.Collect();
  }

  const std::string training_job;
  const std::string node;
  WorkerGpus gpus;  // its first_rank changes under both locks
  RestartMetrics restarts{{{"training_job", training_job}, {"node", node}}};
  SnapshotMetrics snapshots{{{"training_job", training_job}, {"node", node}}};
  ProgressMetrics progress{{{"training_job", training_job}, {"node", node}}};
  std::optional<GpuMemorySampler> gpu_sampler;
  std::map<Pair, gpu::Link> hardware_links;  // by local ranks

  std::mutex ranks_mutex;
  std::map<int, Rank> ranks;
  std::map<int, uint64_t> device_buffers;  // by rank
  std::map<int, StoreUsage> store_usage;
  std::map<int, Clock::duration> waiting;
  std::string warning;
  std::map<Pair, std::string> nccl_transports;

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
  prometheus::Family<prometheus::Counter>& delays =
      prometheus::BuildCounter()
          .Name("gradkeel_rank_late_seconds_total")
          .Help(
              "How long others have waited for the rank: the time from each collective's first call to its "
              "own.")
          .Register(registry);
  std::mutex series_mutex;
  std::map<int, prometheus::Counter*> lateness;
  std::map<std::pair<int, Op>, Series> series;
};

Metrics::Metrics(std::string training_job, std::string node, WorkerGpus gpus)
    : impl_(std::make_unique<Impl>(std::move(training_job), std::move(node), std::move(gpus))) {
  const std::vector<gpu::Device>& devices = impl_->gpus.devices;
  if (devices.empty()) return;
  const GpuMemorySampler& sampler = impl_->gpu_sampler.emplace(devices, impl_->gpus.launcher);
  for (int rank = 0; std::cmp_less(rank, devices.size()); ++rank) {
    for (int peer = rank + 1; std::cmp_less(peer, devices.size()); ++peer) {
      if (devices[rank].uuid == devices[peer].uuid) continue;
      impl_->hardware_links[{rank, peer}] = impl_->hardware_links[{peer, rank}] =
          sampler.link(devices[rank], devices[peer]);
    }
  }
}

Metrics::~Metrics() = default;

void Metrics::start_attempt(int attempt, int first_rank, int world_size) {
  impl_->restarts.start_attempt(attempt, world_size);
  if (first_rank != 0) impl_->progress.clear();
  const std::scoped_lock lock(impl_->ranks_mutex, impl_->series_mutex);
  impl_->device_buffers.clear();
  impl_->store_usage.clear();
  impl_->waiting.clear();
  impl_->nccl_transports.clear();
  if (std::exchange(impl_->gpus.first_rank, first_rank) != first_rank) impl_->drop_ranks();
}

void Metrics::end_attempt() {
  read_ranks_totals();
  impl_->restarts.end_attempt();
}

void Metrics::set_restarts(const std::map<std::string, int>& by_cause) {
  impl_->restarts.set_restarts(by_cause);
}

void Metrics::set_standby_memory(uint64_t bytes) { impl_->restarts.set_standby_memory(bytes); }

SnapshotMetrics& Metrics::snapshots() { return impl_->snapshots; }

ProgressMetrics& Metrics::progress() { return impl_->progress; }

void Metrics::watch_rank(int rank, Fd status_file, uint64_t memory_limit,
                         std::shared_ptr<const Region> region) {
  add_lateness(rank, {});
  const uint64_t peak = read_process_memory(status_file.get()).value_or(ProcessMemory{}).peak;
  const std::scoped_lock lock(impl_->ranks_mutex);
  Impl::Rank& entry = impl_->ranks[rank];
  entry = {std::move(status_file), std::move(region), memory_limit, std::max(peak, entry.peak)};
}

void Metrics::add_rank(int rank) {
  add_lateness(rank, {});
  const std::scoped_lock lock(impl_->ranks_mutex);
  impl_->ranks.try_emplace(rank);
}

void Metrics::forget_rank(int rank) {
  read_ranks_totals();
  const std::scoped_lock lock(impl_->ranks_mutex);
  const auto found = impl_->ranks.find(rank);
  if (found == impl_->ranks.end()) return;
  found->second.status_file = Fd();
  found->second.region.reset();
}

void Metrics::set_device_buffers(int rank, uint64_t bytes) {
  const std::scoped_lock lock(impl_->ranks_mutex);
  if (impl_->device_of(rank) != nullptr) impl_->device_buffers[rank] = bytes;
}

void Metrics::set_store_usage(int rank, const StoreUsage& store_usage) {
  const std::scoped_lock lock(impl_->ranks_mutex);
  impl_->store_usage[rank] = store_usage;
}

void Metrics::set_nccl_link(int rank, int peer, std::string_view transport) {
  const std::scoped_lock lock(impl_->ranks_mutex);
  // NCCL's log is read with a delay, so the line may be about a rank that the pod no longer has.
  if (impl_->device_of(rank) != nullptr) impl_->nccl_transports[{rank, peer}] = transport;
}

void Metrics::record(int rank, Op op, uint64_t bytes, Clock::duration duration) {
  impl_->restarts.finish_collective();
  const std::scoped_lock lock(impl_->series_mutex);
  const Impl::Series& series = impl_->series_of(rank, op);
  series.duration->Observe(std::chrono::duration<double>(duration).count());
  series.bytes->Increment(static_cast<double>(bytes));
}

void Metrics::record_many(const CallTotals& added) {
  impl_->restarts.finish_collective();
  const std::scoped_lock lock(impl_->series_mutex);
  const Impl::Series& series = impl_->series_of(added.rank, added.op);
  series.duration->ObserveMultiple({added.finished.begin(), added.finished.end()},
                                   static_cast<double>(added.nanoseconds) / 1e9);
  series.bytes->Increment(static_cast<double>(added.bytes));
}

void Metrics::read_ranks_totals() {
  const std::scoped_lock lock(impl_->ranks_mutex);
  for (auto& [number, rank] : impl_->ranks) {
    if (!rank.region) continue;
    const Control& control = rank.region->control();
    for (const CallTotals& added : rank.totals.read(number, control.totals)) record_many(added);
    add_lateness(number, std::chrono::nanoseconds(rise_of(control.late_nanoseconds, rank.late_nanoseconds)));
  }
}

void Metrics::add_lateness(int rank, Clock::duration duration) {
  const std::scoped_lock lock(impl_->series_mutex);
  prometheus::Counter*& counter = impl_->lateness[rank];
  if (counter == nullptr) counter = &impl_->delays.Add(impl_->labels(rank));
  counter->Increment(std::chrono::duration<double>(duration).count());
}

void Metrics::set_waiting(std::map<int, Clock::duration> by_rank) {
  const std::scoped_lock lock(impl_->ranks_mutex);
  impl_->waiting = std::move(by_rank);
}

void Metrics::set_warning(std::string text) {
  const std::scoped_lock lock(impl_->ranks_mutex);
  impl_->warning = std::move(text);
}

std::string Metrics::warning() {
  const std::scoped_lock lock(impl_->ranks_mutex);
  return impl_->warning;
}

std::string Metrics::scrape() {
  read_ranks_totals();
  const prometheus::TextSerializer serializer;
  const std::vector<GpuMemorySampler::Reading> readings = impl_->read_gpus();
  const std::scoped_lock lock(impl_->ranks_mutex);
  return serializer.Serialize(impl_->collect_gauges(readings)) +
         serializer.Serialize(impl_->registry.Collect()) + serializer.Serialize(impl_->restarts.collect()) +
         serializer.Serialize(impl_->snapshots.collect()) + serializer.Serialize(impl_->progress.collect());
}

}  // namespace gradkeel
