// Settings that a job may have and that do nothing. They are not refused, because stored jobs have them.
// The operator reports them as events, and the CLI prints them. Each warning reads "path: cause; remedy".
// A default of the CRD's never gives one, since the API server writes those into every job.
// These are pure functions, for any thread.
#pragma once

#include <string>
#include <vector>

#include "operator/api/training_job.h"

namespace gradkeel::api {

// The warnings that hold wherever the job runs, those of misspelt_pod_fields() included.
std::vector<std::string> find_warnings(const TrainingJob& job);

// The further ones on a cluster, which depend on the container that the sidecar runs in. `device_plugin` says
// that NVIDIA's device plugin hands out the GPUs, which puts the sidecar in the trainer's.
std::vector<std::string> container_warnings(const TrainingJob& job, bool device_plugin);

// On a cluster too: the settings that an older sidecar image refuses, where nothing says which release the
// image is. That holds for an image that the job names, and with `default_may_be_older` for the chart's.
std::vector<std::string> sidecar_image_warnings(const TrainingJob& job, bool default_may_be_older);

// Fields of the pod template that are misspelt or wrongly indented, or else newer than Kubernetes 1.34.
// The job need not be valid.
std::vector<std::string> misspelt_pod_fields(const Json& job);

}  // namespace gradkeel::api
