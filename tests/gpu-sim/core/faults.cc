#include "core/faults.h"

#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include "core/machine.h"
#include "core/records.h"

namespace gpusim {
namespace {

using gradkeel::Error;
using gradkeel::split;

struct Rule {
  std::string function;
  Fault fault;
  bool hang = false;
  bool stall = false;
  int gpu = -1;
  int after = 0;
  int times = -1;
};

Rule parse_rule(const std::string& text) {
  const size_t colon = text.find(':');
  if (colon == std::string::npos) throw Error(cat("expected FUNCTION:ACTION, not '", text, "'"));
  Rule rule{.function = text.substr(0, colon)};
  for (const std::string& word : split(text.substr(colon + 1), ',')) {
    const std::string key = word.substr(0, word.find('='));
    const auto value = [&] { return whole_number(word.substr(std::min(key.size() + 1, word.size()))); };
    if (key == "error") {
      rule.fault.error = value();
    } else if (key == "async") {
      rule.fault.async_error = value();
    } else if (word == "oom") {
      rule.fault.out_of_memory = true;
    } else if (word == "hang") {
      rule.hang = true;
    } else if (word == "stall") {
      rule.stall = true;
    } else if (key == "gpu") {
      rule.gpu = value();
    } else if (key == "after") {
      rule.after = value();
    } else if (key == "times") {
      rule.times = value();
    } else {
      throw Error(
          cat("'", word, "' is none of error=N, async=N, oom, hang, stall, gpu=N, after=N and times=N"));
    }
  }
  return rule;
}

std::vector<Rule> parse_rules(const std::string& text) {
  std::vector<Rule> rules;
  for (const std::string& rule : split(text, ';')) {
    if (!rule.empty()) rules.push_back(parse_rule(rule));
  }
  return rules;
}

struct Faults {
  Faults() {
    try {
      rules = parse_rules(environment("GPU_SIM_FAULTS"));
    } catch (const Error& error) {
      // A test that ran without its fault would pass for the wrong reason.
      print_line(cat("GPU_SIM_FAULTS: ", error.what()));
      std::_Exit(2);
    }
  }

  std::mutex mutex;
  std::condition_variable replaced;
  std::vector<Rule> rules;
  uint64_t generation = 1;
};

// Never destroyed: a thread may hang in it while the process exits.
Faults& faults() {
  static auto* const instance = new Faults;
  return *instance;
}

std::string_view without_version(std::string_view function) {
  return function.substr(0, function.find("_v"));
}

}  // namespace

bool Fault::still_stalled() const {
  if (stalled_in == 0) return false;
  const std::lock_guard lock(faults().mutex);
  return faults().generation == stalled_in;
}

Fault take_fault(std::string_view function, int gpu) {
  Faults& all = faults();
  std::unique_lock lock(all.mutex);
  for (Rule& rule : all.rules) {
    if (without_version(rule.function) != without_version(function)) continue;
    if ((rule.gpu >= 0 && rule.gpu != gpu) || rule.times == 0) continue;
    if (rule.after > 0) {
      --rule.after;
      continue;
    }
    if (rule.times > 0) --rule.times;
    record("fault", cat("function=", without_version(function)));
    Fault fault = rule.fault;
    const uint64_t generation = all.generation;
    if (rule.stall) fault.stalled_in = generation;
    if (rule.hang) all.replaced.wait(lock, [&] { return all.generation != generation; });
    return fault;
  }
  return {};
}

}  // namespace gpusim

int gpu_sim_set_faults(const char* faults) {
  try {
    auto rules = gpusim::parse_rules(faults);
    auto& all = gpusim::faults();
    const std::lock_guard lock(all.mutex);
    all.rules = std::move(rules);
    ++all.generation;
    all.replaced.notify_all();
    return 0;
  } catch (const gradkeel::Error& error) {
    gpusim::print_line(error.what());
    return 1;
  }
}
