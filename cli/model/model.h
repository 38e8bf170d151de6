// Reads a model's tensors from a file, for `gradkeel plan`, on its main thread. The file is untrusted, so it
// is read one entry at a time and never held as a tree.
#pragma once

#include <vector>

#include "cli/model/tensor.h"

namespace gradkeel::model {

// The tensors of a .safetensors file, of an index of such files, or of a YAML or JSON list: at least one.
// "-" is standard input. All tensors are as the file has them. Throws InvalidInput, naming the file.
std::vector<Tensor> read(const std::string& path);

}  // namespace gradkeel::model
