// RecordWriter: one worker's folder in the store, from the choice of the run's name to its outcome.
// `gradkeel run` has one, on its main thread, and each process that it forks has a copy. They never write at
// the same time.
//
// A folder appears whole, by a rename, and that is all the agreement that runs and machines need. A worker
// shows that it lives in two ways: a lock on its kAliveFile, which ends with its last process, and that
// file's modification time, which it keeps in the future for readers that cannot see the lock.
#pragma once

#include "cli/records/store.h"
#include "common/os/fd.h"

namespace gradkeel::records {

struct WantedName {
  std::string text;
  bool is_stem = false;  // it gets the next free number, as in "train-7"
};

class RecordWriter {
 public:
  // Joins the record that other workers of the same run have begun, if there is one. Throws InvalidInput if
  // the name is another run's, and Error if the store cannot be written.
  RecordWriter(fs::path store, const WantedName& name, const RunRecord& record);

  const std::string& name() const { return name_; }
  const fs::path& store() const { return store_; }
  fs::path folder() const { return store_ / name_ / worker_; }

  // Throws Error.
  void save(const RunRecord& record) const;

  // Other machines take the worker for alive for so long from now.
  void renew(std::chrono::seconds time) const;

  // Frees the name of a run that never started.
  void discard();

 private:
  bool try_name(const std::string& name, bool is_numbered, const fs::path& draft, const RunRecord& record);
  void take_next_number(const std::string& stem, const fs::path& draft, const RunRecord& record);

  fs::path store_;
  std::string worker_;
  std::string name_;
  Fd alive_;
};

}  // namespace gradkeel::records
