// The names, labels and annotations of a job's children, for the operator and the CLI, on any thread.
// They must never change: a new release finds a running job's pods by them.
#pragma once

#include <string>
#include <string_view>

namespace gradkeel::render {

inline constexpr const char* kJobLabel = "gradkeel.io/job";
inline constexpr const char* kNodeRankLabel = "gradkeel.io/node-rank";
inline constexpr const char* kAttemptLabel = "gradkeel.io/attempt";
inline constexpr const char* kUidLabel = "gradkeel.io/job-uid";
// "NODE/2,3": the GPUs of a pod that no allocator of Kubernetes accounts for.
inline constexpr const char* kHeldGpusAnnotation = "gradkeel.io/gpus";
// The sidecar's metrics port, on pods with hostNetwork, where it is not the usual one.
inline constexpr const char* kMetricsPortAnnotation = "gradkeel.io/metrics-port";
// A MemberList, which the operator puts on the list's first pod. That pod's sidecar reads it as a file.
inline constexpr const char* kMembersAnnotation = "gradkeel.io/members";
// The trainer's exit code, which the operator sets once it has one. Other containers read it as a file.
inline constexpr const char* kExitCodeAnnotation = "gradkeel.io/trainer-exit-code";

// The two numbers that end a pod's name. Under Recreate they are its attempt and its worker. In place a pod
// outlasts both: its serial is higher than that of any earlier pod with its number, and its number is one
// that no other present pod has.
struct PodId {
  int serial = 0;
  int number = 0;

  auto operator<=>(const PodId&) const = default;
};

// The names of a job's children. A job's name may be longer than a Service's or a host's, hold dots or
// start with a digit; a hash of its UID keeps the shortened forms apart, and jobs that reuse a name too.
class Names {
 public:
  Names(std::string_view job_name, std::string_view name_space, std::string_view uid);

  // The name of the Service, and the start of every pod's.
  const std::string& base() const { return base_; }
  const std::string& label() const { return label_; }

  // The first has serial 0. One that replaces it needs another name: a kubelet never reads an immutable
  // Secret again while any of its pods names it, so new pods there would get the old value.
  std::string secret(int serial) const;
  std::string pod(int attempt, int worker) const;
  std::string pod(PodId id) const { return pod(id.serial, id.number); }
  std::string host(int attempt, std::string_view worker) const;

 private:
  std::string base_;
  std::string label_;
  std::string name_space_;
};

}  // namespace gradkeel::render
