// Placeholders for the values that only a launcher knows, such as a rank's number, in a command's words and
// variables. The operator and `gradkeel run` write them, and the launcher fills them in for each rank and
// attempt. These are pure functions, for any thread.
//
// A kubelet has expanded the command by then, so a plain $(RANK) may be an escaped one, or part of a Secret.
// A placeholder therefore has a tag that no other text has, as in $(RANK:4f2a...). To a kubelet that is an
// unknown variable, which it leaves alone.
#pragma once

#include <string>
#include <string_view>

#include "common/os/process.h"

namespace gradkeel {

// Holds the tag. A command without it has no placeholders.
inline constexpr const char* kPlaceholderTagVariable = "GRADKEEL_PLACEHOLDER_TAG";

std::string placeholder(std::string_view name, std::string_view tag);

// Also removes the tag's variable. A name that `values` lacks becomes $(NAME), as it was written.
Command fill_placeholders(Command command, const Environment& values);

}  // namespace gradkeel
