// How far a job has come, as its rank 0 reports with gradkeel.report().
//
// The sidecar of that rank serves it as a JSON document. The operator asks for it while the job runs, and the
// launcher leaves the last one in its container's termination message. Any thread may call these functions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gradkeel {

// On the sidecar's metrics port. Its status is 404 until there has been a report.
inline constexpr const char* kProgressPath = "/progress";

// The sidecar's datagram socket for reports. It answers an empty datagram with the document.
inline std::string progress_socket_path(const std::string& socket_path) { return socket_path + ".progress"; }

struct Progress {
  // For the steps that are left, at the present pace. Empty if the total or the pace is not known.
  std::optional<int64_t> seconds_left() const;

  int64_t step = 0;
  int64_t total = 0;            // 0 if it is not known
  std::string loss;             // from describe_loss(); empty if none has been reported
  double seconds_per_step = 0;  // 0 until two steps have been reported

  bool operator==(const Progress&) const = default;
};

// Six digits, as in "0.123457" or "1e-07". Or "NaN", "Inf" or "-Inf".
std::string describe_loss(double loss);

// "42%", rounded down so that only the last step gives 100%. Without a total, "step 1200".
std::string describe_done(const Progress& progress);

// As kubectl writes ages: "45s", "3m20s", "2h15m" or "3d4h".
std::string describe_time_left(int64_t seconds);

std::string to_document(const Progress& progress);

// Empty unless the text is such a document. It may come from a user's pod, so no field is trusted.
std::optional<Progress> read_progress(std::string_view document);

// What a launcher appends to its termination message once the job has succeeded, and the reverse. A Cause
// before it is read as without it.
std::string final_progress_suffix(const Progress& progress);
std::optional<Progress> read_final_progress(std::string_view termination_message);

}  // namespace gradkeel
