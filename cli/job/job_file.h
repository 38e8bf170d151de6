// Finds the TrainingJobs in a file, validates them, and gives each problem and warning its line. `gradkeel
// run`, `validate` and `render` call it on the main thread. A job keeps at most 50 of each.
#pragma once

#include <string>
#include <vector>

#include "common/yaml/yaml.h"
#include "operator/api/training_job.h"

namespace gradkeel::cli {

// What messages call a file. "-" is standard input.
std::string source_of(const std::string& path);

// At most 8 MiB. Throws InvalidInput.
std::string read_input(const std::string& path);

// A problem or a warning, as "path: cause; remedy".
struct Finding {
  int line = 0;
  std::string text;
};

// A TrainingJob as it stands in a file.
struct WrittenJob {
  explicit WrittenJob(Document written);

  // Checks this in place of what the document holds. Lines are still the document's.
  void replace_object(Json job);

  // These add problems or warnings. They find the line of each, and keep all in the file's order.
  void refuse(const std::vector<std::string>& found);
  void warn(const std::vector<std::string>& found);

  // "SOURCE is not a valid job:", and a line for each finding.
  std::string refusal(const std::string& source) const;
  std::vector<std::string> warning_lines(const std::string& source) const;

  Document document;
  std::shared_ptr<const Json> object;
  std::vector<Finding> problems;  // at first, those that would stop it anywhere
  std::vector<Finding> warnings;
};

// The TrainingJobs among a file's documents: at least one. Throws InvalidInput, naming `source`.
std::vector<WrittenJob> find_jobs(const std::string& text, const std::string& source);

// The one job in a file's text, which must be valid. Throws InvalidInput.
api::TrainingJob find_job(const std::string& text, const std::string& source,
                          std::vector<std::string>& warnings);

}  // namespace gradkeel::cli
