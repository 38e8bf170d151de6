// `gradkeel-sidecar install`: the init container that copies gradkeel's files for the trainer's container,
// and unpacks the job's code.
#include <sys/stat.h>

#include <filesystem>

#include "common/archive/archive.h"
#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/os/process.h"
#include "common/text/text.h"
#include "sidecar/commands.h"

namespace gradkeel {
namespace {

namespace fs = std::filesystem;

// Links stay links, so that a large library with several names is copied once. An init container may run
// again, so whatever is there is replaced.
void copy_tree(const fs::path& source, const fs::path& target) {
  if (fs::is_directory(fs::symlink_status(source))) {
    fs::create_directories(target);
    for (const fs::directory_entry& entry : fs::directory_iterator(source))
      copy_tree(entry.path(), target / entry.path().filename());
    return;
  }
  fs::create_directories(target.parent_path());
  fs::remove(target);
  fs::copy(source, target, fs::copy_options::copy_symlinks);
}

}  // namespace

int install(const std::string& folder, bool with_sidecar) {
  const fs::path prefix = install_prefix();
  if (std::error_code ignored; fs::equivalent(prefix, folder, ignored))
    throw InvalidInput(folder + " is where gradkeel is installed already; give another folder");
  ::umask(022);  // the trainer may be another user
  std::vector<std::string> parts{"bin/gradkeel-launcher", "include", "python"};
  if (with_sidecar) {
    // The sidecar's run path finds lib/ beside its bin/. That holds all it needs but glibc and the driver.
    parts.insert(parts.end(), {"bin/gradkeel-sidecar", "lib"});
  } else {
    parts.insert(parts.end(), {"lib/libgradkeel.so", "lib/libnccl-profiler-gradkeel.so"});
  }
  for (const std::string& part : parts) copy_tree(prefix / part, fs::path(folder) / part);
  return 0;
}

void unpack_code(const std::string& parts, const std::string& folder) {
  std::string compressed = read_file(parts + "/0");
  for (int part = 1; fs::exists(cat(parts, '/', part)); ++part)
    compressed += read_file(cat(parts, '/', part));
  ::umask(0);  // the trainer may be another user, and writes beside its code. Only the pod sees the volume
  archive::unpack(compressed, folder);
}

}  // namespace gradkeel
