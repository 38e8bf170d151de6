// Standbys: starts ranks, from a Python process that has already made their imports where there is one.
// docs/standby.md says what a script can rely on.
//
// The launcher has one for as long as it runs, on its only thread. No call waits for a standby, and a rank
// whose standby is not ready starts cold.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <vector>

#include "trainer/launcher/ranks.h"
#include "trainer/launcher/standby_process.h"

namespace gradkeel {

class Standbys {
 public:
  // `report` prints one of gradkeel's own lines, such as why a rank starts cold. Unless `enabled`, it only
  // calls spawn().
  Standbys(bool enabled, std::function<void(const std::string&)> report);

  // Like spawn(): the result is a child of this process, and leads a session of its own.
  pid_t start(const Child& rank, const ChildFiles& files);

  // Call it at least once a second, also between attempts.
  void tick();

  // A rank may end before the next tick, and have left a note of why it started cold.
  void on_rank_exit();

  // A child of this process that is neither a rank nor a sidecar has been reaped.
  void on_exit(pid_t process);

  // Kills them all, and makes no more until a rank is started again.
  void clear() { places_.clear(); }

  // These and their descendants belong to no attempt, and are left alone when one ends.
  std::vector<pid_t> processes() const;

  // What all the standbys take, in bytes.
  uint64_t memory() const;

 private:
  // What is kept for one Child::place, over all its attempts.
  struct Place {
    Child rank;  // as it was last started
    StreamKinds streams;
    StandbyFiles files;
    std::list<StandbyProcess> standbys;  // the oldest first
    int64_t limit = INT32_MAX;           // how many of the log's imports a standby may make
    int failures = 0;                    // of standbys, since one last became ready or a rank
    uint64_t log_size = 0;
    Deadline catch_up_at;
    Deadline next_standby_at;
    bool lacks_memory = false;
  };

  pid_t start_warm(Place& place, const Command& hooked, const ChildFiles& files);
  void read_notes(Place& place);
  void follow_log(Place& place);
  void on_failure(Place& place, const std::string& what);
  void drop_for_memory();
  void add_standby(Place& place);
  void say_once(const Child& rank, const std::string& text);

  bool enabled_;
  std::function<void(const std::string&)> report_;
  std::map<int, Place> places_;
  std::set<std::string> said_;
  uint64_t largest_standby_ = 0;
  Deadline next_tick_;
};

}  // namespace gradkeel
