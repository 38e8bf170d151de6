#pragma once

#include <filesystem>
#include <vector>

#include "cli/model/tensor.h"

namespace gradkeel::model {

// Reads only the header, and checks that the file is as long as that says. Throws InvalidInput.
std::vector<Tensor> read_safetensors(const std::filesystem::path& path);

// The tensors in an index's `weight_map`, from the headers of its files in that folder. Throws InvalidInput.
std::vector<Tensor> read_shards(const Json& weight_map, const std::filesystem::path& folder);

}  // namespace gradkeel::model
