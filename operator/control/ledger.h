#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "operator/control/books.h"

namespace gradkeel::control {

// The reservations of unfinished jobs. One is entered here before it is written to its job's status, so it
// counts even while that write is in flight or its answer is lost. Any thread may call it.
class Ledger {
 public:
  // Enters a reservation that an earlier operator stored.
  void restore(const Holder& job, const Assignment& assignment);

  // Reserves all of a job's named GPUs or none, so that two jobs never wait for each other's. Returns who
  // holds them, if anyone does. `in_use` is called with the ledger locked: a job's pods appear there
  // before its reservation goes, so none slips between the two.
  std::string reserve(const api::TrainingJob& job, Assignment& assignment,
                      const std::function<std::vector<Holding>()>& in_use);

  // Ends the reservation under a key, unless it is that of `kept_uid`. True if one ended.
  bool release(const std::string& key, const std::string& kept_uid = "");

 private:
  struct Entry {
    std::string job_uid;
    Assignment assignment;
  };

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace gradkeel::control
