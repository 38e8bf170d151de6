// Answers "will it fit?" in words and in JSON, for `gradkeel plan`. Any thread may call these pure functions.
#pragma once

#include <map>

#include "cli/model/loaded_model.h"
#include "cli/model/training_memory.h"

namespace gradkeel::model {

struct MemoryReport {
  LoadedModel model;
  Precision precision;
  Training training;
  std::map<Strategy, std::vector<DeviceMemory>> by_strategy;  // the chosen one, and those to compare it with

  const std::vector<DeviceMemory>& devices() const { return by_strategy.at(training.strategy); }
};

// What was counted, a row and a bar for each device, what is left out, and the answer.
std::string as_text(const MemoryReport& report);

// One object, with a line for each device.
std::string as_json(const MemoryReport& report);

}  // namespace gradkeel::model
