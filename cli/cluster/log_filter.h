// Picks the lines of one rank, or of some attempts, out of the log of a trainer's container. It goes by what
// the launcher writes there: each line's prefix, and in a pod that outlasts its attempts the line with which
// each begins. It does no I/O, and one thread at a time may use a filter.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace gradkeel::cluster {

struct LogSelection {
  static constexpr int kEveryAttempt = std::numeric_limits<int>::max();

  bool has_attempt(int attempt) const { return first_attempt <= attempt && attempt <= last_attempt; }

  int rank = -1;  // -1: all, and the launcher's own lines too
  int first_attempt = 0;
  int last_attempt = kEveryAttempt;
};

class LogFilter {
 public:
  // Until the log says otherwise, its lines are taken to be of `attempt`, and the pod to have the rank.
  LogFilter(const LogSelection& selection, int attempt) : selection_(selection), attempt_(attempt) {}

  // Give it every line in order, without its end. Returns what to show of it, if anything.
  std::optional<std::string> take(std::string_view line);

 private:
  void note_new_attempt(std::string_view line);

  LogSelection selection_;
  int attempt_;
  bool has_rank_ = true;
};

}  // namespace gradkeel::cluster
