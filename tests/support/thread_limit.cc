// A library for LD_PRELOAD, under which a program can start only so many threads, as at a limit on processes.
//
// A real limit does not bind root. THREAD_LIMIT is the start of the program's name, a colon, and the number.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>

extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                              void* argument) noexcept {
  static std::atomic<long> started = 0;
  const char* const limit = std::getenv("THREAD_LIMIT");
  const char* const colon = limit == nullptr ? nullptr : std::strchr(limit, ':');
  if (colon != nullptr && std::strncmp(program_invocation_short_name, limit, colon - limit) == 0 &&
      started++ >= std::strtol(colon + 1, nullptr, 10))
    return EAGAIN;
  return reinterpret_cast<decltype(&pthread_create)>(::dlsym(RTLD_NEXT, "pthread_create"))(thread, attributes,
                                                                                           body, argument);
}
