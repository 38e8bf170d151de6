#include "cli/records/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "common/error/error.h"
#include "common/os/net.h"
#include "common/os/process.h"
#include "common/text/printable.h"
#include "common/text/text.h"

namespace gradkeel::records {
namespace {

constexpr int64_t kOldestTemporaryMs = 3'600'000;
constexpr int64_t kHighestRunNumber = 999'999'999'999;

int64_t milliseconds_of(const timespec& time) { return time.tv_sec * 1000 + time.tv_nsec / 1'000'000; }

int64_t last_change_ms(const fs::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 ? milliseconds_of(status.st_ctim) : 0;
}

// What a worker's kAliveFile says.
struct Liveness {
  bool is_locked = false;
  bool has_locks = false;  // the file system has
  int64_t renewed_ms = 0;
  int64_t expires_ms = 0;
};

Liveness read_liveness(const fs::path& worker) {
  const Fd file(::open((worker / kAliveFile).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) return {};
  const bool is_free = ::flock(file.get(), LOCK_SH | LOCK_NB) == 0;
  const bool is_locked = !is_free && errno == EWOULDBLOCK;
  return {is_locked, is_free || is_locked, milliseconds_of(status.st_ctim), milliseconds_of(status.st_mtim)};
}

RunRecord read_worker(const fs::path& worker) {
  // In this order, since a worker records its end before it gives up the lock.
  const Liveness liveness = read_liveness(worker);
  const Fd file(::open((worker / kRecordFile).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) throw InvalidInput(errno_text());
  RunRecord record = parse_record(read_all(file.get(), "it"));
  if (has_ended(record.state) || liveness.is_locked) return record;
  // Many shared file systems show a lock only on the machine that holds it.
  const bool lock_would_show = liveness.has_locks && record.host == host_name();
  if (!lock_would_show && now_ms() < liveness.expires_ms) return record;
  const bool was_waiting = record.state == RunState::kWaiting;
  record.state = was_waiting ? RunState::kStopped : RunState::kKilled;
  record.ended_ms = std::max(liveness.renewed_ms, record.started_ms);
  record.cause = was_waiting ? "it was ended while it waited for GPUs"
                             : "it ended without recording how, as after SIGKILL or the loss of its machine";
  return record;
}

std::vector<fs::path> worker_folders(const fs::path& run) {
  std::vector<std::string> names = entries_of(run);
  std::erase_if(names, [](const std::string& name) { return !name.starts_with("worker-"); });
  std::ranges::sort(names, {}, [](const std::string& name) { return std::pair(name.size(), name); });
  std::vector<fs::path> folders;
  folders.reserve(names.size());
  for (const std::string& name : names) folders.push_back(run / name);
  return folders;
}

struct EndedRun {
  int64_t ended_ms = 0;
  uint64_t bytes = 0;
  std::string name;
};

std::optional<EndedRun> as_ended_run(const fs::path& store, const std::string& name) try {
  const std::optional<StoredRun> run = read_run(store, name);
  if (!run || !has_ended(run->whole.state)) return std::nullopt;
  const bool knows_size =
      std::ranges::all_of(run->workers, [](const RunRecord& worker) { return worker.exit_code.has_value(); });
  return EndedRun{run->whole.ended_ms, knows_size ? run->whole.output_bytes : bytes_under(store / name),
                  name};
} catch (const InvalidInput&) {
  for (const fs::path& worker : worker_folders(store / name)) {
    if (const Liveness liveness = read_liveness(worker); liveness.is_locked || now_ms() < liveness.expires_ms)
      return std::nullopt;
  }
  return EndedRun{last_change_ms(store / name), bytes_under(store / name), name};
}

}  // namespace

fs::path store_folder() {
  const std::string state = get_env("XDG_STATE_HOME").value_or("");
  const std::optional<std::string> home = get_env("HOME");
  // The specification has a relative path ignored.
  if (!state.starts_with('/') && !home) throw Error("neither XDG_STATE_HOME nor HOME is set");
  fs::path store = fs::path(state.starts_with('/') ? state : *home + "/.local/state") / "gradkeel/runs";
  if (struct stat status{}; ::stat(store.c_str(), &status) == 0 && status.st_uid != ::geteuid())
    throw Error(cat(printable(store.string()), " belongs to another user"));
  return store;
}

std::vector<std::string> entries_of(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error))
    names.push_back(entry->path().filename());
  return names;
}

uint64_t bytes_under(const fs::path& folder) {
  uint64_t bytes = 0;
  for (const std::string& name : entries_of(folder)) {
    if (struct stat status{}; ::lstat((folder / name).c_str(), &status) == 0)
      bytes += S_ISDIR(status.st_mode) ? bytes_under(folder / name) : status.st_size;
  }
  return bytes;
}

std::vector<std::string> run_names(const fs::path& store) {
  std::vector<std::string> names = entries_of(store);
  std::erase_if(names, [](const std::string& name) { return !name_problem(name).empty(); });
  return names;
}

std::vector<int64_t> run_numbers(const fs::path& store, const std::string& stem) {
  std::vector<int64_t> numbers;
  for (const std::string& name : run_names(store)) {
    if (!name.starts_with(stem + '-')) continue;
    const int64_t number = parse_integer(name.substr(stem.size() + 1)).value_or(0);
    if (number > 0 && number <= kHighestRunNumber) numbers.push_back(number);
  }
  std::ranges::sort(numbers, std::greater());
  return numbers;
}

std::optional<StoredRun> read_run(const fs::path& store, const std::string& name) {
  if (const std::string problem = name_problem(name); !problem.empty())
    throw InvalidInput(cat("the name \"", printable(name), "\" ", problem));
  const fs::path folder = store / name;
  StoredRun run{.name = name, .folders = worker_folders(folder)};
  std::string problem = run.folders.empty() ? "it has no worker's folder" : "";
  for (const fs::path& worker : run.folders) {
    try {
      run.workers.push_back(read_worker(worker));
    } catch (const InvalidInput& error) {
      problem = cat(worker.filename().string(), '/', kRecordFile, ": ", error.what());
    }
  }
  if (problem.empty()) {
    run.whole = merge_workers(run.workers);
    return run;
  }
  if (::access(folder.c_str(), F_OK) != 0) return std::nullopt;
  throw InvalidInput(printable(cat("the record of run ", name, " is damaged or unreadable: ", problem,
                                   "; to forget the run, remove ", folder.string())));
}

void remove_old_runs(const fs::path& store, StoreLimits limits) {
  std::error_code ignored;
  std::vector<EndedRun> ended;
  for (const std::string& name : entries_of(store)) {
    if (name.starts_with(".new-") || name.starts_with(".old-")) {
      if (now_ms() - last_change_ms(store / name) > kOldestTemporaryMs) fs::remove_all(store / name, ignored);
    } else if (name_problem(name).empty()) {
      if (std::optional<EndedRun> run = as_ended_run(store, name)) ended.push_back(*std::move(run));
    }
  }
  std::ranges::sort(ended, std::greater(), &EndedRun::ended_ms);
  uint64_t bytes = 0;
  for (size_t newer = 0; newer < ended.size(); ++newer) {
    bytes += ended[newer].bytes;
    if (newer == 0 || (newer < limits.runs && bytes <= limits.bytes)) continue;
    // Renamed first, so that no reader finds half a record.
    const fs::path old = store / cat(".old-", ended[newer].name, '-', ::getpid());
    fs::rename(store / ended[newer].name, old, ignored);
    fs::remove_all(old, ignored);
  }
}

}  // namespace gradkeel::records
