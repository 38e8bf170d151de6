#include "common/error/limit_behind.h"

#include <sys/resource.h>

#include <cerrno>

#include "common/text/text.h"

namespace gradkeel {

std::string limit_behind(int error) {
  rlimit limit{};
  if (error == EFBIG && ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    return cat("; the file size limit (ulimit -f) is ", limit.rlim_cur, " bytes");
  if (error == EMFILE && ::getrlimit(RLIMIT_NOFILE, &limit) == 0)
    return cat("; the limit on open files (ulimit -n) is ", limit.rlim_cur);
  return "";
}

}  // namespace gradkeel
