#pragma once

#include <string>

#include "operator/api/training_job.h"

namespace gradkeel::cli {

// The one TrainingJob in a file's text. Throws InvalidInput, naming `source`.
api::TrainingJob find_job(const std::string& text, const std::string& source);

}  // namespace gradkeel::cli
