#pragma once

#include <string>

namespace gradkeel::cpu {

// How many threads of this process can compute at once, given its affinity and its cgroups' quotas.
int usable_cpus(const std::string& root = "");

}  // namespace gradkeel::cpu
