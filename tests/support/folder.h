// A new, empty folder for one test. It is removed with all that it holds when the object is destroyed, so the
// test's threads must have finished with it by then.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "common/error/error.h"

namespace gradkeel {

struct TemporaryFolder {
  TemporaryFolder() {
    if (::mkdtemp(path.data()) == nullptr) throw_errno("mkdtemp");
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  // A thread of a library that is still loaded may add a file meanwhile.
  ~TemporaryFolder() {
    std::error_code error;
    do {
      std::filesystem::remove_all(path, error);
    } while (error == std::errc::directory_not_empty);
  }

  std::string path = "/tmp/gradkeel-test-XXXXXX";
};

}  // namespace gradkeel
