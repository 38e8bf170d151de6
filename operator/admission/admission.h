// What admission has decided for one GPU job: whether it may have pods, how many, and where not. plan() makes
// it, and decide() follows it. A plain value, for any thread.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "operator/render/excluded_nodes.h"

namespace gradkeel::control {

struct Admission {
  enum class State : uint8_t {
    kWaiting,       // in line. It may have no pods
    kUnknownClass,  // its PriorityClass does not exist, so it is not in line
    kTooLarge,      // for the cluster as it is. It is not in line, and has pods only for an autoscaler
    kAdmitted,
    kPreempted,  // it must give up its pods, and is then in line again
  };

  // For the pods of one entry of spec.workers.
  struct Pods {
    bool excludes_any() const { return !reserved_nodes.empty() || !reserved_gpus.empty(); }

    int admitted = 0;
    std::set<std::string> counted_nodes;   // where those of them without a node would fit
    render::ExcludedNodes reserved_nodes;  // which they must not take from earlier jobs
    std::set<std::string> reserved_gpus;  // likewise: UUIDs on the counted nodes, for their claims to exclude
    int for_autoscaler = 0;               // further pods, to be left pending
    render::ExcludedNodes present_nodes;  // all that those could otherwise go to

    bool operator==(const Pods&) const = default;
  };

  State state{};
  int priority = 0;
  int position = 0;                   // in line, from 1; 0 if it is not in line
  std::string message;                // why it lacks GPUs; it names no job of another namespace
  std::map<int, Pods> entries;        // those with GPUs
  std::set<std::string> surrendered;  // the pods that an elastic job must give up
  bool delays_pods = false;           // it must make none just yet
  bool others_wait = false;           // it is admitted, and other jobs are in line

  bool operator==(const Admission&) const = default;
};

}  // namespace gradkeel::control
