// A model's tensors as training would hold them, which is not always as they were saved: tied tensors once,
// none that Transformers skips, and the type of the chosen precision. `gradkeel plan` calls it, on its main
// thread.
#pragma once

#include <vector>

#include "cli/model/tensor.h"

namespace gradkeel::model {

struct Precision {
  std::string name = "auto";
  std::optional<ElementType> type;  // of the weights. Without one, config.json's, or else each tensor's own
  bool autocasts = false;
};

// Throws InvalidInput, with the names that there are.
Precision precision_named(const std::string& name);

struct LoadedModel {
  std::string file;  // the one that was read
  std::vector<Tensor> tensors;
  std::vector<Tensor> tied;   // saved as copies of one of `tensors`
  std::vector<Tensor> stale;  // saved, but not loaded
};

// From a Hugging Face model's folder, or from what model::read() takes. Saved weights are read with the
// config.json beside them. Throws InvalidInput, also for weights that are quantised or only part of a model.
LoadedModel load(const std::string& path, const Precision& precision);

}  // namespace gradkeel::model
