// The sidecar image that a pod was made with. An annotation keeps its name, since an admission webhook may
// change the container's. Pure functions, on any thread.
#pragma once

#include <string>

#include "common/yaml/json.h"

namespace gradkeel::render {

void note_sidecar_image(Json& pod);

// A pod from an older operator has no annotation, and its container's image counts.
std::string sidecar_image_of(const Json& pod);

}  // namespace gradkeel::render
