// A folder of code as `gradkeel submit` sends it: its files, and their archive within the size limits. The
// main thread uses it. A folder that is over a limit is refused before it has all been read, with the names
// of its largest parts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace gradkeel::cluster {

inline constexpr size_t kMaxCodeFiles = 20'000;

struct CodeFile {
  std::string path;  // within the folder
  uint64_t size = 0;
  bool is_executable = false;
  std::optional<std::string> link_target;
};

struct Code {
  std::filesystem::path folder;  // canonical
  std::vector<CodeFile> files;   // by path
  std::vector<std::string> warnings;
};

// Reads no file's contents, and applies no limit. Throws InvalidInput.
Code find_code(const std::string& folder);

// Throws InvalidInput if there is no file, or the code is over a limit.
std::string pack(const Code& code);

// "8 MiB compressed, and 128 MiB in 20000 files before that".
std::string describe_code_limits();

}  // namespace gradkeel::cluster
