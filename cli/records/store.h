// The folder that holds a user's records: finding runs in it, reading them, and removing old ones.
// `gradkeel run`, `ls`, `logs` and `stacks` call these on the main thread. Any number of processes, on any
// number of machines, may use one folder at once.
//
//   runs/NAME/worker-N/run.json     a RunRecord; a run on one machine has only worker-0
//                     /alive        locked while the worker runs; see RecordWriter
//                     /attempt-N/   the output; see LogWriter
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/records/record.h"

namespace gradkeel::records {

namespace fs = std::filesystem;

inline constexpr const char* kRecordFile = "run.json";
inline constexpr const char* kAliveFile = "alive";

struct StoredRun {
  std::string name;
  RunRecord whole;  // of all its workers
  std::vector<RunRecord> workers;
  std::vector<fs::path> folders;  // of those workers
};

struct StoreLimits {
  size_t runs = 200;  // that have ended
  uint64_t bytes = uint64_t{1} << 30;
};

// $XDG_STATE_HOME/gradkeel/runs, which need not exist. Throws Error if neither that variable nor HOME says
// where it is, or if it is another user's.
fs::path store_folder();

// Without any that vanish meanwhile. Empty if the folder cannot be read.
std::vector<std::string> entries_of(const fs::path& folder);

// Of all the files in it, at any depth.
uint64_t bytes_under(const fs::path& folder);

std::vector<std::string> run_names(const fs::path& store);

// The N of each run that is called STEM-N, highest first.
std::vector<int64_t> run_numbers(const fs::path& store, const std::string& stem);

// Empty if there is no such run. A worker that has gone without recording its end reads as kKilled, or as
// kStopped if it was still waiting. Throws
// InvalidInput for a name that no run can have, and for a record that cannot be read.
std::optional<StoredRun> read_run(const fs::path& store, const std::string& name);

// Removes the runs that ended longest ago, until the rest are within the limits. The latest always stays.
void remove_old_runs(const fs::path& store, StoreLimits limits = {});

}  // namespace gradkeel::records
