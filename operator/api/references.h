// References to variables, written $(NAME), in a container's command, args and env. They are found by a
// kubelet's rules: $$ is an escaped $, and a name runs to the next ")". The operator and `gradkeel run` call
// these pure functions, on any thread.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "operator/api/training_job.h"

namespace gradkeel::api {

// Puts what `replace` returns for a name in place of that reference. All else stays as it is, $$ included.
std::string replace_references(std::string_view text,
                               const std::function<std::optional<std::string>(const std::string&)>& replace);

// Text that a kubelet turns back into `text`, whatever references that has.
std::string escape_dollars(std::string_view text);

// The same for a user's word, which a job can hold only if it is UTF-8. Throws InvalidInput, naming `what`.
std::string as_literal(std::string_view word, std::string_view what);

// The names that the container refers to, and does not define in its env.
std::set<std::string> outside_references(const Json& container);

// Whether the job's launchers have a value for $(NAME).
bool is_rank_variable(const TrainingJob& job, std::string_view name);

// The trainer, ready for a kubelet to expand. Each reference to a rank variable has become its value in
// `known`, or else a placeholder for the launcher.
Json resolve_rank_references(const TrainingJob& job, const std::map<std::string, std::string>& known);

}  // namespace gradkeel::api
