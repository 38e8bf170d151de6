// Kubernetes and the sidecars of one job that restarts in place, in virtual time, for the tests of decide().
//
// It runs on the test's thread, a second at a time. Each pod gets a node of its own unless the test says
// otherwise. The sidecars keep the contract of common/worker/restarts.h, and know nothing of the operator's
// rules, so that a list which breaks one leads to two parts that train at once.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "operator/decide/decide.h"

namespace gradkeel::control {

struct SimulatedPod {
  bool is_alive() const { return started && !exit_state; }

  Json object;
  Pod summary;  // of the object
  std::optional<Time> scheduled;
  bool is_cut_off = false;     // its node reaches only the other nodes that are, and not the API server
  bool is_isolated = false;    // it reaches no other pod, although its kubelet is well
  bool never_ends = false;     // as with a process that cannot be killed
  bool is_wedged = false;      // its kubelet does nothing, although its node is ready
  bool sidecar_hangs = false;  // the pod does not end when its trainer has
  bool has_exit_program = false;
  std::optional<Time> writes_until;  // its exit program keeps the trainer running
  std::optional<Cause> departure;    // what its launcher has said as it began to leave
  bool started = false;              // what follows is known on its node alone
  std::optional<Time> exits;         // its launcher is leaving
  std::optional<Json> exit_state;
  std::optional<MemberList> file;

  // Its sidecar's memory.
  int version = 0;
  int attempt = -1;
  int attempt_version = 0;
  RestartCounts counts;
  bool trains = false;
  Time heard;  // from its coordinator
  RestartStatus report;
};

class SimulatedCluster {
 public:
  static constexpr Time kStart = std::chrono::sys_days(std::chrono::year(2030) / 1 / 1);
  static constexpr Seconds kGrace{30};

  // False if a quota refuses it.
  bool create(const Json& rendered);
  void remove(const std::string& name);
  void patch(const std::string& name, const Json& change);
  void tick();

  // The coordinator counts a rank's failure, and starts the next attempt. False if nothing is training.
  bool fail_rank(Cause::Kind kind, const std::string& text, const std::string& blamed = "", int rank = -1);
  void exit_alone(const std::string& name, Cause::Kind kind, const std::string& text);
  void run_out_of_memory(const std::string& name);
  void end_job(JobEnd end, const Cause& cause);

  std::set<std::string> lost_nodes() const;
  // The lists whose members all run one attempt.
  std::vector<MemberList> training() const;

  Time now = kStart;
  std::map<std::string, SimulatedPod> pods;
  int nodes = 100;
  int quota = 100;
  Seconds start_time{2};
  Seconds stop_time{1};
  std::optional<std::string> pull_error;  // for pods that have yet to start
  std::vector<int> attempts;              // all that have begun
  std::map<int, MemberList> lists;        // all that pods were given, by version
  int rank_failures = 0;
  int revision = 0;  // rises with each change of a pod

 private:
  void schedule(SimulatedPod& pod);
  void run_kubelet(SimulatedPod& pod);
  void coordinate(SimulatedPod& coordinator);
  void leave(SimulatedPod& pod, const Cause& cause, std::optional<JobEnd> end = std::nullopt);

  int made_ = 0;
  std::map<std::string, Time> cut_since_;  // by node
};

}  // namespace gradkeel::control
