// What a cluster's other programs expect of a pod: the toleration of GPU nodes, a runtime class, the marks
// that autoscalers read, Istio's annotations, and one user for both added containers. What the template sets
// wins. render::pod() calls it, on any thread.
#pragma once

#include "operator/render/render.h"

namespace gradkeel::render {

// An earlier release began the job. Its later pods get none of this, and no fitted resources, so that they
// run as its first did.
inline bool keeps_earlier_pods(const ResolvedJob& resolved) { return !resolved.refuses_unknown_fields; }

void follow_conventions(const ResolvedJob& resolved, int worker, Json& pod);

}  // namespace gradkeel::render
