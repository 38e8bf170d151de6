#include "cli/cluster/code.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>

#include "cli/cluster/git_files.h"
#include "common/archive/archive.h"
#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "common/text/units.h"
#include "operator/api/code.h"

namespace gradkeel::cluster {
namespace {

constexpr size_t kMaxCompressedBytes = api::kMaxCodeSecrets * api::kCodeBytesPerSecret;
constexpr size_t kMostNamed = 5;  // in a message

[[noreturn]] void throw_unreadable(const std::string& path) {
  const std::string why = errno_text();
  throw InvalidInput(cat("cannot read ", printable(path), ": ", why));
}

bool leads_outside(const std::filesystem::path& relative) {
  return relative.empty() || relative.is_absolute() || *relative.begin() == "..";
}

// The folder has another path in the pod, so a link into it must not depend on its path here.
std::string portable_target(const Code& code, const std::filesystem::path& link) {
  const std::filesystem::path place = code.folder / link;
  const std::filesystem::path target = std::filesystem::read_symlink(place);
  if (!leads_outside((link.parent_path() / target).lexically_normal())) return target;
  std::error_code error;
  const std::filesystem::path resolved =
      std::filesystem::weakly_canonical(place.parent_path() / target, error);
  if (error || leads_outside(resolved.lexically_relative(code.folder))) return target;
  return resolved.lexically_relative(place.parent_path());
}

// git still lists the tracked files of a folder that has since been replaced by a link.
bool lies_behind_link(const std::string& path, const std::set<std::string>& links) {
  for (size_t slash = path.find('/'); slash != std::string::npos; slash = path.find('/', slash + 1)) {
    if (links.contains(path.substr(0, slash))) return true;
  }
  return false;
}

bool is_sent(const Code& code, std::string path) {
  if (path.ends_with('/')) path.pop_back();
  const auto first_from = [&](const std::string& start) {
    const auto found = std::ranges::lower_bound(code.files, start, {}, &CodeFile::path);
    return found == code.files.end() ? std::string() : found->path;
  };
  return path == "." || first_from(path) == path || first_from(path + '/').starts_with(path + '/');
}

void warn_of_broken_links(Code& code) {
  std::vector<std::string> broken;
  for (const CodeFile& file : code.files) {
    if (!file.link_target) continue;
    std::error_code error;
    const std::filesystem::path target =
        std::filesystem::canonical(code.folder / file.path, error).lexically_relative(code.folder);
    if (error || leads_outside(target) || !is_sent(code, target))
      broken.push_back(printable(cat(file.path, " -> ", *file.link_target)));
  }
  if (broken.empty()) return;
  const size_t count = broken.size();
  broken.resize(std::min(count, kMostNamed));
  code.warnings.push_back(cat("links are sent as links, and what ", counted(count, "link"),
                              count == 1 ? " points" : " point", " to is not sent: ", join(broken, ", ")));
}

// Names the entries of the folder that count most towards the limit.
[[noreturn]] void refuse_code(const Code& code, const std::string& excess, bool by_count) {
  std::map<std::string, uint64_t> totals;
  for (const CodeFile& file : code.files) {
    const size_t slash = file.path.find('/');
    totals[file.path.substr(0, slash == std::string::npos ? slash : slash + 1)] += by_count ? 1 : file.size;
  }
  std::vector<std::pair<std::string, uint64_t>> largest(totals.begin(), totals.end());
  std::ranges::stable_sort(largest, std::greater(), &std::pair<std::string, uint64_t>::second);
  largest.resize(std::min(largest.size(), kMostNamed));
  std::string named;
  for (const auto& [name, total] : largest) {
    named += cat(named.empty() ? "" : ", ", printable(name), " (",
                 by_count ? counted(total, "file") : describe_bytes(total), ')');
  }
  throw InvalidInput(cat("the code in ", printable(code.folder.string()), ' ', excess,
                         ". Its largest parts are ", named,
                         ". Add what is not code to .gitignore, or name a smaller folder with --code; "
                         "--list-files shows what would be sent"));
}

void check_listed_sizes(const Code& code) {
  if (code.files.empty()) {
    throw InvalidInput(cat(printable(code.folder.string()),
                           " has no file that git would keep; if a repository around it ignores it, run git "
                           "init there, and if the image has the code, give --no-code"));
  }
  if (code.files.size() > kMaxCodeFiles)
    refuse_code(code, cat("has ", code.files.size(), " files, and the limit is ", kMaxCodeFiles), true);
  uint64_t total = 0;
  for (const CodeFile& file : code.files) total += file.size;
  if (total > archive::kMaxUnpackedBytes)
    refuse_code(code, cat("takes ", describe_bytes(total), ", and the limit is ", describe_code_limits()),
                false);
}

void add_to_archive(const std::filesystem::path& folder, const CodeFile& file, archive::Writer& writer) {
  if (file.link_target) return writer.add_link(file.path, *file.link_target);
  const Fd input(::open((folder / file.path).c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  if (!input) throw_unreadable(file.path);
  writer.add_file(file.path, input.get(), file.size, file.is_executable);
}

}  // namespace

Code find_code(const std::string& folder) {
  std::error_code error;
  Code code{std::filesystem::canonical(folder, error)};
  if (error || !std::filesystem::is_directory(code.folder))
    throw InvalidInput(cat("--code: ", printable(folder), " is not a folder"));
  std::set<std::string> links;
  for (const std::string& path : files_git_would_keep(code.folder, code.warnings)) {
    struct stat status{};
    if (lies_behind_link(path, links)) continue;
    if (::lstat((code.folder / path).c_str(), &status) != 0) {
      if (errno == ENOENT || errno == ENOTDIR) continue;  // it is tracked, and has been deleted
      throw_unreadable(path);
    }
    if (S_ISREG(status.st_mode)) {
      code.files.push_back({path, static_cast<uint64_t>(status.st_size), (status.st_mode & S_IXUSR) != 0});
    } else if (S_ISLNK(status.st_mode)) {
      code.files.push_back({.path = path, .link_target = portable_target(code, path)});
      links.insert(path);
    }
  }
  warn_of_broken_links(code);
  return code;
}

std::string pack(const Code& code) {
  check_listed_sizes(code);
  try {
    archive::Writer writer(kMaxCompressedBytes);
    for (const CodeFile& file : code.files) add_to_archive(code.folder, file, writer);
    return writer.finish();
  } catch (const archive::TooLarge&) {
    refuse_code(code, cat("is over the limit of ", kMaxCompressedBytes >> 20, " MiB compressed"), false);
  }
}

std::string describe_code_limits() {
  return cat(kMaxCompressedBytes >> 20, " MiB compressed, and ", archive::kMaxUnpackedBytes >> 20, " MiB in ",
             kMaxCodeFiles, " files before that");
}

}  // namespace gradkeel::cluster
