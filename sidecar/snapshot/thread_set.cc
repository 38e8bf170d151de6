#include "sidecar/snapshot/thread_set.h"

#include <algorithm>
#include <utility>

#include "common/log/log.h"
#include "common/os/thread.h"

namespace gradkeel::snapshot {

ThreadSet::~ThreadSet() {
  for (Entry& entry : entries_) entry.thread.request_stop();
}

void ThreadSet::start(Body body) {
  const std::scoped_lock lock(mutex_);
  entries_.remove_if([](const Entry& entry) { return entry.has_ended || !entry.thread.joinable(); });
  Entry& entry = entries_.emplace_back();
  entry.thread =
      start_thread("for snapshots", [&entry, run = std::move(body)](const std::stop_token& stop) mutable {
        try {
          std::exchange(run, nullptr)(stop);  // what it owns is gone before it counts as ended
        } catch (const std::exception& error) {
          log::debug("a connection for snapshots has ended: ", error.what());
        }
        entry.has_ended = true;
      });
}

size_t ThreadSet::running() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(
      entries_, [](const Entry& entry) { return !entry.has_ended && entry.thread.joinable(); });
}

}  // namespace gradkeel::snapshot
