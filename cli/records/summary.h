// Puts a run's record into words, for the end of `gradkeel run` and for `gradkeel ls`. These are pure
// functions, for any thread. What they return is safe for a terminal.
#pragma once

#include "cli/records/record.h"

namespace gradkeel::records {

// "0.4 s", "12 s", "2 min 3 s", "5 h 0 min" or "3 d 4 h".
std::string describe_duration(int64_t milliseconds);

// On one line, and quoted as for a shell where a word needs it.
std::string describe_command(const std::vector<std::string>& command);

// Until `now`, if it has not ended.
int64_t duration_ms(const RunRecord& record, int64_t now);

// The lines with which a run ends. `name` is empty if it has no record.
std::string closing_summary(const std::string& name, const RunRecord& record);

// All that the record says, with a row for each rank.
std::string describe_run(const std::string& name, const RunRecord& record, int64_t now);

}  // namespace gradkeel::records
