// What the template's containers learn of the job: their pod's place in it, and the trainer's exit code.
// A pure function, which pod() calls on any thread.
#pragma once

#include "operator/render/render.h"

namespace gradkeel::render {

// `spec` is the template's, before gradkeel has changed its containers or added its own.
void inform_user_containers(const ResolvedJob& resolved, int worker, Json& spec);

}  // namespace gradkeel::render
