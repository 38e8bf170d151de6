#include "sidecar/server/store_memory.h"

#include "common/ipc/shared_pages.h"
#include "common/os/limits.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// The sidecar's resident shared memory includes the ranks' own buffers, so what it has claimed is counted
// here.
std::atomic<uint64_t> claimed_bytes = 0;

struct ClaimedPages {
  ClaimedPages(const Fd& file, uint64_t size) : pages(file, size, true), bytes(size) {
    claimed_bytes += bytes;
  }
  ClaimedPages(const ClaimedPages&) = delete;
  ~ClaimedPages() { claimed_bytes -= bytes; }

  SharedPages pages;
  uint64_t bytes;
};

// Pages are claimed at once, so asking for too many would get the sidecar killed rather than refused.
SharedBlock allocate_on_host(uint64_t least_bytes) {
  const uint64_t bytes = (least_bytes + Region::kPage - 1) / Region::kPage * Region::kPage;
  const std::string status = try_read_file("/proc/self/status").value_or("");
  const uint64_t used = kibibyte_field(status, "RssAnon:").value_or(0) +
                        kibibyte_field(status, "RssFile:").value_or(0) + claimed_bytes;
  const uint64_t limit = memory_limit();
  uint64_t room = limit - std::min(limit, used);
  // These count what the process's own figures leave out, such as snapshots.
  for (const MemoryRoom& each : memory_rooms()) room = std::min(room, each.free);
  if (bytes > room) {
    throw Error(cat("out of memory: its share needs ", bytes, " bytes, and the sidecar has room for ", room,
                    " of its ", limit));
  }
  Fd file = sealed_file(bytes);
  auto pages = std::make_shared<ClaimedPages>(file, bytes);
  return {std::move(file), bytes, std::move(pages)};
}

}  // namespace

void StoreUsageTotals::replace(int rank, const StoreUsage& before, const StoreUsage& after,
                               Metrics& metrics) {
  const std::scoped_lock lock(mutex_);
  StoreUsage& total = by_rank_[rank];
  for (const auto part : {&StoreUsage::owned, &StoreUsage::on_host, &StoreUsage::on_gpu})
    total.*part = total.*part - before.*part + after.*part;
  metrics.set_store_usage(rank, total);
}

SharedBlock StoreMemory::allocate(uint64_t store, uint64_t least_bytes, bool on_gpu) {
  if (on_gpu && gpus_ == nullptr) throw Error("this worker has no GPU");
  SharedBlock block = on_gpu ? gpus_->allocate(rank_, least_bytes) : allocate_on_host(least_bytes);
  stores_[store].blocks.push_back({on_gpu, block.bytes, block.memory});
  publish();
  return block;
}

void StoreMemory::undo(uint64_t store) {
  if (auto& blocks = stores_[store].blocks; !blocks.empty()) blocks.pop_back();
  publish();
}

void StoreMemory::close(uint64_t store) {
  stores_.erase(store);
  publish();
}

void StoreMemory::set_owned(uint64_t store, uint64_t bytes) {
  stores_[store].owned = bytes;
  publish();
}

void StoreMemory::publish() {
  StoreUsage store_usage;
  for (const auto& [id, store] : stores_) {
    store_usage.owned += store.owned;
    for (const Block& block : store.blocks)
      (block.on_gpu ? store_usage.on_gpu : store_usage.on_host) += block.bytes;
  }
  totals_.replace(rank_, std::exchange(published_, store_usage), store_usage, metrics_);
}

}  // namespace gradkeel
