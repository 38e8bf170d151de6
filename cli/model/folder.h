// Finds the weights in a Hugging Face model's folder, for model::load(), on the main thread. It looks at
// names only, and never chooses between two files that could each be the model.
#pragma once

#include <filesystem>

namespace gradkeel::model {

// The .safetensors file, or the index of several, that holds the model. The folder may also be a model's
// folder in the hub's cache, the one that has `snapshots`. Throws InvalidInput with what is there instead.
std::filesystem::path find_weights(const std::filesystem::path& folder);

// Whether the name is like model-00001-of-00004.safetensors.
bool is_shard(const std::filesystem::path& file);

}  // namespace gradkeel::model
