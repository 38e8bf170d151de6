#include "operator/render/names.h"

#include <algorithm>

#include "common/text/text.h"

namespace gradkeel::render {
namespace {

constexpr size_t kLongestLabel = 63;
constexpr size_t kHashLetters = 6;
constexpr size_t kRoomForNumbers = sizeof("-99999-16383") - 1;  // attempt and worker

std::string with_hash(std::string text, size_t longest, std::string_view hashed) {
  text.resize(std::min(text.size(), longest - 1 - kHashLetters));
  text.erase(text.find_last_not_of("-.") + 1);
  return cat(text, '-', to_hex(bytes_of(stable_hash(hashed))).substr(0, kHashLetters));
}

std::string as_dns_label(std::string name) {
  std::ranges::replace(name, '.', '-');
  return name.find_first_of("0123456789") == 0 ? "job-" + name : name;
}

}  // namespace

Names::Names(std::string_view job_name, std::string_view name_space, std::string_view uid)
    : base_(with_hash(as_dns_label(std::string(job_name)), kLongestLabel - kRoomForNumbers, uid)),
      label_(job_name.size() <= kLongestLabel ? job_name
                                              : with_hash(std::string(job_name), kLongestLabel, job_name)),
      name_space_(name_space) {}

std::string Names::secret(int serial) const { return serial == 0 ? base_ : cat(base_, "-secret-", serial); }

std::string Names::pod(int attempt, int worker) const { return cat(base_, '-', attempt, '-', worker); }

// Without the cluster's domain, which the pod's search path supplies.
std::string Names::host(int attempt, std::string_view worker) const {
  return cat(base_, '-', attempt, '-', worker, '.', base_, '.', name_space_, ".svc");
}

}  // namespace gradkeel::render
