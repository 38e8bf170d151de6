#include "cli/model/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/text/text.h"

namespace gradkeel::model {

std::string why_unreadable(const std::filesystem::path& path, std::error_code failure) {
  if (failure != std::errc::no_such_file_or_directory) return failure.message();
  std::error_code unknown;
  if (const std::filesystem::path target = std::filesystem::read_symlink(path, unknown); !unknown) {
    return cat("it is a link to ", target.string(),
               ", which is missing; download the model again, or copy it out of the hub's cache with cp -L");
  }
  const bool is_like_a_hub_name = path.is_relative() && std::ranges::count(path.native(), '/') == 1 &&
                                  !std::filesystem::exists(path.parent_path(), unknown);
  return cat(failure.message(),
             is_like_a_hub_name ? "; for a model on the hub, give the folder that hf download prints" : "");
}

std::string read_text(const std::filesystem::path& path, const std::string& source) {
  constexpr size_t kMaxTextBytes = size_t{256} << 20;
  const Fd file(path == "-" ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) {
    const std::error_code failure(errno, std::generic_category());
    throw InvalidInput(cat("cannot read ", source, ": ", why_unreadable(path, failure)));
  }
  std::string text = read_all(file.get(), source, kMaxTextBytes);
  if (text.starts_with("version https://git-lfs"))
    throw InvalidInput(cat(source, ": is a Git LFS pointer; run git lfs pull"));
  return text;
}

}  // namespace gradkeel::model
