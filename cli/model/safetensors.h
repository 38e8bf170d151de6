// Reads the tensors of a .safetensors file, or of a model that an index spreads over several such files.
// model::read() calls it, on the main thread. It reads the headers, and 4 KiB of each tensor that may be
// tied. Memory stays within a few times the headers' size.
#pragma once

#include <deque>
#include <filesystem>
#include <vector>

#include "cli/model/tensor.h"

namespace gradkeel::model {

// The tensors, sorted by name. Checks that the file is as long as its header says. Throws InvalidInput.
std::vector<Tensor> read_safetensors(const std::filesystem::path& path);

// An entry of an index's `weight_map`.
struct IndexEntry {
  std::string file;
  std::string tensor;

  auto operator<=>(const IndexEntry&) const = default;
};

// The tensors of the files in `folder` that the index names. Each file must hold exactly the tensors that the
// index puts there. Throws InvalidInput.
std::vector<Tensor> read_shards(std::deque<IndexEntry> index, const std::filesystem::path& folder);

}  // namespace gradkeel::model
