// Between a job and admission: what the job reports of itself, and which of its pods an admission lets it
// make. The GPU allocator calls these pure functions, on reconcile threads.
#pragma once

#include "operator/admission/job_queue.h"
#include "operator/decide/decide.h"

namespace gradkeel::control {

// All of the report but the request and its source.
JobReport report_of(const render::ResolvedJob& resolved, Time created, const Observed& observed);

// Whether the job is to have pods: admitted ones, or some for an autoscaler.
bool allows_pods(const Admission& admission);

// For ResolvedJob::exclusions.
std::map<int, render::PodExclusion> exclusions_of(const render::ResolvedJob& resolved,
                                                  const std::vector<Pod>& pods, const Admission& admission);

}  // namespace gradkeel::control
