#include "common/os/descriptor_limit.h"

#include <sys/resource.h>

#include <algorithm>

namespace gradkeel {
namespace {

// Rank 0's store has a connection for each rank, and so has each of a rank's Gloo groups.
constexpr rlim_t kDescriptorsPerRank = 4;
constexpr rlim_t kOtherDescriptors = 64;

rlimit childs_limit{};  // zero until this process has raised its own

}  // namespace

void raise_descriptor_limit(int ranks) {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  if (childs_limit.rlim_max == 0) childs_limit = files;
  const rlim_t needed = kOtherDescriptors + kDescriptorsPerRank * static_cast<rlim_t>(ranks);
  childs_limit.rlim_cur = std::min(std::max(childs_limit.rlim_cur, needed), files.rlim_max);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

void set_childs_descriptor_limit() {
  if (childs_limit.rlim_max != 0) ::setrlimit(RLIMIT_NOFILE, &childs_limit);
}

}  // namespace gradkeel
