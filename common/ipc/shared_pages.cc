#include "common/ipc/shared_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/error/error.h"
#include "common/error/limit_behind.h"
#include "common/text/text.h"

namespace gradkeel {

Fd sealed_file(size_t bytes) {
  // Asked first, since in a user's program the kernel's refusal would be a fatal SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
    throw Error(
        cat("cannot make ", bytes, " bytes of shared memory, which counts as a file", limit_behind(EFBIG)));
  Fd file =
      Fd::checked(::memfd_create("gradkeel", MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot make shared memory");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("cannot size shared memory");
  }
  return file;
}

bool is_sealed_file(const Fd& file, size_t bytes) {
  struct stat status{};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0 && ::fstat(file.get(), &status) == 0 &&
         std::cmp_equal(status.st_size, bytes);
}

Fd duplicate(int fd) { return Fd::checked(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "cannot duplicate a descriptor"); }

SharedPages::SharedPages(const Fd& file, size_t bytes, bool claim)
    : bytes_(bytes),
      data_(static_cast<std::byte*>(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                           MAP_SHARED | (claim ? MAP_POPULATE : 0), file.get(), 0))) {
  if (data_ == MAP_FAILED) throw_errno("cannot map shared memory");
}

SharedPages::~SharedPages() { ::munmap(data_, bytes_); }

}  // namespace gradkeel
