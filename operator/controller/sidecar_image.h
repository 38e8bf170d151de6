// Keeps all the pods of a job that restarts in place on one sidecar image. Sidecars of different releases may
// refuse each other, so after an upgrade a new pod must not take the chart's image while older pods remain.
// Any reconcile thread may call it.
#pragma once

#include "operator/controller/settings.h"
#include "operator/decide/decide.h"
#include "operator/kube/client.h"

namespace gradkeel::control {

// Call it before pods are made. If those that the job has run another image than the chart's, `resolved` is
// changed as if the job named that image. It reads one of them from the API server.
void keep_sidecar_image(kube::Client& client, const Settings& settings, const Observed& observed,
                        render::ResolvedJob& resolved);

}  // namespace gradkeel::control
