// Adds --local-rank to a rank's command, for scripts that were written for torch.distributed.launch.
//
// `gradkeel run --pass-local-rank` uses it. It is a pure function, so any thread may call it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradkeel {

// The argument goes ahead of the script's own, or last if the command shows no script. Throws InvalidInput
// for a shell's -c, whose line would not get it.
std::vector<std::string> with_local_rank(std::vector<std::string> argv, std::string_view value);

}  // namespace gradkeel
