#include <sys/stat.h>

#include <filesystem>

#include "common/process.h"
#include "sidecar/commands.h"

namespace gradkeel {

int install(const std::string& folder) {
  namespace fs = std::filesystem;
  const fs::path prefix = install_prefix();
  ::umask(022);  // the trainer may be another user
  for (const char* part : {"bin/gradkeel-launcher", "lib/libgradkeel.so", "include", "python"}) {
    const fs::path target = fs::path(folder) / part;
    fs::create_directories(target.parent_path());
    fs::copy(prefix / part, target, fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  }
  return 0;
}

}  // namespace gradkeel
