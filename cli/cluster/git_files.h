// Which of a folder's files are code, for `gradkeel submit` on the main thread. It asks git, so the answer is
// git's own: the tracked files, and the others that no .gitignore or exclude file ignores. That holds for a
// folder outside any repository too. Nothing in the folder is changed.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace gradkeel::cluster {

// The paths are relative to `folder`, which must be canonical. They include those of submodules and nested
// repositories, and tracked files that have been deleted. What git warns of is added to `warnings`. Throws
// InvalidInput.
std::set<std::string> files_git_would_keep(const std::filesystem::path& folder,
                                           std::vector<std::string>& warnings);

}  // namespace gradkeel::cluster
