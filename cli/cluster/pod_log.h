// Reads the log of one pod's trainer through the API server. Each read goes on after the last line of the one
// before, so a broken connection loses no line and repeats none. One thread at a time may use a PodLog.
#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "cli/cluster/connection.h"
#include "cli/cluster/log_filter.h"
#include "operator/render/names.h"

namespace gradkeel::cluster {

// Takes one line, with its end. False once nobody reads the lines.
using LineWriter = std::function<bool(std::string_view)>;

class PodLog {
 public:
  // Nothing if the pod's trainer has not started, or cannot have any of the selected lines.
  static std::optional<PodLog> find(const Json& job, const Json& pod, const LogSelection& selection);

  render::PodId id() const { return id_; }

  // Writes the new lines: those that are there now, or with `follow` all until the connection ends. False if
  // `write` returned false. Throws Error.
  bool read(const Connection& connection, bool follow, const LineWriter& write, const std::stop_token& stop);

  std::string describe_failure(const std::exception& error) const;

 private:
  PodLog(std::string pod, std::string container, render::PodId id, const LogFilter& filter)
      : pod_(std::move(pod)), container_(std::move(container)), id_(id), filter_(filter) {}

  std::string pod_;
  std::string container_;
  render::PodId id_;
  LogFilter filter_;
  std::string last_time_;  // of the latest line, as the kubelet writes it: later times sort after it
};

}  // namespace gradkeel::cluster
