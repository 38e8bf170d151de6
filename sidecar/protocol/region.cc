#include "sidecar/protocol/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/error.h"

namespace gradkeel {

Fd Region::make_file(int world_size) {
  Fd file =
      Fd::checked(::memfd_create("gradkeel", MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot make shared memory");
  if (::ftruncate(file.get(), static_cast<off_t>(size_for(world_size))) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("cannot size shared memory");
  }
  return file;
}

Region::Region(int world_size) : Region(world_size, make_file(world_size)) {}

Region::Region(int world_size, Fd file)
    : world_size_(world_size),
      file_(std::move(file)),
      base_(static_cast<std::byte*>(
          ::mmap(nullptr, size_for(world_size_), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0))) {
  if (base_ == MAP_FAILED) throw_errno("cannot map shared memory");
}

Region::~Region() { ::munmap(base_, size_for(world_size_)); }

uint64_t Region::resident_bytes() const {
  struct stat status{};
  return ::fstat(file_.get(), &status) == 0 ? status.st_blocks * 512 : 0;
}

}  // namespace gradkeel
