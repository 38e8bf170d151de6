// The steps of decide(), for this folder alone. They run in a fixed order on decide()'s thread. One that
// returns true has settled the job's status, and the later ones are skipped.
#pragma once

#include "operator/decide/decide.h"

namespace gradkeel::control {

// From the end of a grace period until a pod is seen to have ended.
inline constexpr Seconds kKubeletDelay{10};

// Their input and output, for a valid job that has not finished.
struct Step {
  const render::ResolvedJob& resolved;
  const api::TrainingJob& job;
  const Observed& observed;
  const PodsByWorker& pods;
  Decision& decision;
  Status& status;  // the decision's

  bool has_begun() const;  // the attempt has, or has had, a pod
  bool all_made() const;   // every worker has its pod

  // Sets the status of a job that is not running yet. `obstacle` says what it waits for, where that is known.
  // A job that is restarting keeps that phase until it runs again.
  void wait(Phase phase, Reason reason, const std::optional<std::string>& obstacle = std::nullopt) const;
};

// decide.cc: what is the same under every restart strategy.
bool fail_past_deadline(const Step& step);
bool follow_suspend(const Step& step);
bool reserve(const Step& step);
int master_port_of(const Step& step);
// All that is known of a rank's GPU, given what the status had.
Gpu gpu_of(const Step& step, int worker, int local_rank, const Gpu& stored);

// admission.cc: a GPU job has only the pods that admission allows it.
bool follow_admission(const Step& step);
void withhold_pods(const Step& step);
void record_admission(const Observed& observed, Status& status);
// It is admitted, has pods without a node, and others are in line.
bool keeps_others_waiting(const Step& step);
bool withholds_gpus(const Step& step);                        // likewise, or it has reserved named GPUs
bool lacks_gpus(const Step& step, const api::Worker& entry);  // for the entry's minimum

// restart.cc: once the attempt has failed, decides between a restart and the job's end.
bool handle_failure(const Step& step);

// start.cc: when an attempt may begin, and how long it may stay partly scheduled.
bool wait_for_earlier_pods(const Step& step);
bool wait_for_retry(const Step& step);
bool requeue_if_partly_scheduled(const Step& step);
bool awaits_new_node(const Step& step);  // an autoscaler is adding one for a pod
// Keeps the time for which the job has been partly scheduled.
bool is_due_for_requeue(const Step& step, bool partly_scheduled);
// Ends the attempt without counting a failure, and releases its pods, GPUs and ports.
void requeue(const Step& step, const std::string& why);

// cleanup.cc: what becomes of children that are done with, and of a finished job.
void clean_up(const Observed& observed, Decision& decision);

}  // namespace gradkeel::control
