// Reads a model's text files, and explains the ways in which a downloaded model's files go missing. The
// readers in this folder call it, on the main thread.
#pragma once

#include <filesystem>
#include <string>
#include <system_error>

namespace gradkeel::model {

// The system's reason. For a link whose target is gone, or a model's name on the hub, also what to do.
std::string why_unreadable(const std::filesystem::path& path, std::error_code failure);

// At most 256 MiB. "-" is standard input. Throws InvalidInput, naming `source`, also for a Git LFS pointer.
std::string read_text(const std::filesystem::path& path, const std::string& source);

}  // namespace gradkeel::model
