#include "cli/cluster/git_files.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/os/process.h"
#include "common/text/printable.h"
#include "common/text/text.h"

namespace gradkeel::cluster {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestListing = size_t{256} << 20;

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(get_env("TMPDIR").value_or("/tmp") + "/gradkeel-git-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) throw_errno("cannot make the folder " + path_);
    path_ = fs::absolute(path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// Returns its output.
std::string run_git(const fs::path& folder, std::vector<std::string> arguments,
                    std::vector<std::string>& warnings) {
  arguments.insert(arguments.begin(), {"git", "-c", "core.fsmonitor="});
  Command command{std::move(arguments), current_environment(), folder};
  // A hook that submits a job has these set for its own repository.
  for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}) command.environment.erase(name);
  Pipe output;
  const Fd errors = Fd::checked(::memfd_create("git", MFD_CLOEXEC), "memfd_create");
  pid_t child = 0;
  try {
    child = spawn(command, {.output = output.write_end.get(), .errors = errors.get()});
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat(error.what(), "; install git, which tells what .gitignore leaves out"));
  }
  output.write_end = Fd();
  std::string printed = read_all(output.read_end.get(), "the list of the code's files", kLongestListing);
  int status = 0;
  ::waitpid(child, &status, 0);
  ::lseek(errors.get(), 0, SEEK_SET);
  const std::string said = printable(trim(read_all(errors.get(), "git's messages")));
  if (exit_code(status) != 0)
    throw InvalidInput(cat("git cannot list the files of ", printable(folder.string()), ": ", said));
  for (const std::string& line : split(said, '\n')) warnings.push_back("git: " + line);
  return printed;
}

bool is_repository(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / ".git/HEAD", ignored) || fs::is_regular_file(folder / ".git", ignored);
}

bool is_in_repository(const fs::path& folder) {
  return is_repository(folder) || (folder.has_relative_path() && is_in_repository(folder.parent_path()));
}

// git lists a repository within another as one entry. `options` go before its subcommand.
void add_files(const fs::path& folder, const std::string& prefix, std::vector<std::string> options,
               std::set<std::string>& files, std::vector<std::string>& warnings) {
  options.insert(options.end(), {"ls-files", "-z", "--cached", "--others", "--exclude-standard"});
  for (std::string& path : split(run_git(folder, std::move(options), warnings), '\0')) {
    if (path.ends_with('/')) path.pop_back();
    if (path == ".") continue;  // the folder is a submodule that has not been checked out
    if (std::error_code ignored;
        fs::is_directory(fs::symlink_status(folder / path, ignored)) && is_repository(folder / path)) {
      add_files(folder / path, cat(prefix, path, '/'), {}, files, warnings);
    } else {
      files.insert(prefix + path);
    }
  }
}

}  // namespace

std::set<std::string> files_git_would_keep(const fs::path& folder, std::vector<std::string>& warnings) {
  std::set<std::string> files;
  if (is_in_repository(folder)) {
    add_files(folder, "", {}, files, warnings);
    return files;
  }
  const TemporaryFolder repository;
  run_git(repository.path(), {"init", "--quiet", "--bare", "--template="}, warnings);
  add_files(folder, "", {"--git-dir=" + repository.path(), "--work-tree=" + folder.string()}, files,
            warnings);
  return files;
}

}  // namespace gradkeel::cluster
