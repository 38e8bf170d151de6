#include "common/log/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>

#include "common/error.h"
#include "common/process.h"

namespace gradkeel::log {
namespace {

constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                             spdlog::level::err};

struct Logger {
  Logger() { logger.set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %v", spdlog::pattern_time_type::utc); }
  std::mutex mutex;  // ThreadSanitizer cannot see the lock inside the shared library
  spdlog::logger logger{"gradkeel", std::make_shared<spdlog::sinks::stderr_sink_st>()};
};

Logger& instance() {
  static Logger logger;
  return logger;
}

}  // namespace

void configure_from_environment() {
  const std::string name = get_env("GRADKEEL_LOG_LEVEL").value_or("info");
  const auto level = spdlog::level::from_str(name);
  if (std::ranges::find(kLevels, level) == kLevels.end()) {
    throw InvalidInput(cat("GRADKEEL_LOG_LEVEL is \"", name, "\"; use debug, info, warning or error"));
  }
  instance().logger.set_level(level);
}

void write(Level level, std::string_view message) {
  const std::scoped_lock lock(instance().mutex);
  instance().logger.log(kLevels.at(static_cast<size_t>(level)), message);
}

}  // namespace gradkeel::log
