#include "common/log/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/os/process.h"
#include "common/text/printable.h"

namespace gradkeel::log {
namespace {

constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                             spdlog::level::err};

constexpr const char* kTextPattern = "%Y-%m-%dT%H:%M:%S.%eZ %l %v";
constexpr const char* kJsonPattern = R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%v})";

std::string as_json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

struct Logger {
  Logger() { set_format(false); }

  void set_format(bool as_json) {
    json = as_json;
    logger.set_pattern(json ? kJsonPattern : kTextPattern, spdlog::pattern_time_type::utc);
  }

  bool json = false;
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
  const std::string format = get_env("GRADKEEL_LOG_FORMAT").value_or("text");
  if (format != "text" && format != "json")
    throw InvalidInput(cat("GRADKEEL_LOG_FORMAT is \"", format, "\"; use text or json"));
  const std::scoped_lock lock(instance().mutex);
  instance().logger.set_level(level);
  instance().set_format(format == "json");
}

void write(Level level, std::string_view message) {
  const std::scoped_lock lock(instance().mutex);
  const std::string line = instance().json ? as_json_string(message) : printable(message);
  instance().logger.log(kLevels.at(static_cast<size_t>(level)), line);
}

}  // namespace gradkeel::log
