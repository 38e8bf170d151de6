#include "cli/job_file.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/text.h"
#include "common/yaml/yaml.h"

namespace gradkeel::cli {

api::TrainingJob find_job(const std::string& text, const std::string& source) {
  std::vector<Json> jobs;
  std::vector<std::string> other_kinds;
  for (Json& document : parse_yaml(text, source)) {
    if (const std::string kind = text_at(document, {"kind"}); kind == api::kKind) {
      jobs.push_back(std::move(document));
    } else if (!kind.empty()) {
      other_kinds.push_back(kind);
    }
  }
  if (jobs.empty() && !other_kinds.empty())
    throw InvalidInput(
        cat(source, " must hold a document with kind: TrainingJob, not only ", join(other_kinds, ", ")));
  if (jobs.size() != 1) {
    throw InvalidInput(cat(source, " must hold one document with kind: TrainingJob, not ", jobs.size(),
                           jobs.empty() ? "; to run a command, put it after --" : ""));
  }
  try {
    return api::parse_job(std::make_shared<const Json>(std::move(jobs.front())));
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat(source, " is not a valid job:\n  ", join(split(error.what(), '\n'), "\n  ")));
  }
}

}  // namespace gradkeel::cli
