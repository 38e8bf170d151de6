// Reads the few fields of a Hugging Face model's config.json, or an adapter's adapter_config.json, that bear
// on its memory. model::load() calls it, on the main thread. All other fields are skipped.
#pragma once

#include <filesystem>

#include "cli/model/tensor.h"

namespace gradkeel::model {

struct Config {
  std::optional<ElementType> dtype;  // the type in which from_pretrained() loads the model
  bool ties_embeddings = true;
  bool is_quantised = false;
  std::string quantisation_method;  // as JSON, for a message. It may be empty
  std::string base_model;           // of an adapter, likewise
};

// Nothing if there is no such file. Throws InvalidInput, naming it.
std::optional<Config> read_config(const std::filesystem::path& file);

}  // namespace gradkeel::model
