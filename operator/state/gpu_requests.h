// How many of the device plugin's GPUs a pod takes, as the scheduler counts them. A pure function, for any
// thread.
#pragma once

#include "common/yaml/json.h"

namespace gradkeel::control {

int plugin_gpus_of(const Json& pod);

}  // namespace gradkeel::control
