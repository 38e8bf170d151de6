// What a tensor's name says about it. A .safetensors file does not tell parameters from buffers, nor which
// tensors are tied, so these are the names that PyTorch, Transformers and the libraries around them use. Any
// thread may call these pure functions.
#pragma once

#include <optional>
#include <string_view>

namespace gradkeel::model {

// A floating-point tensor that is saved with a model but not trained, such as batch norm's running_mean.
bool is_known_buffer(std::string_view name);

// What Transformers skips in old checkpoints: the causal masks of GPT-2, GPT-J and GPT-NeoX, which are named
// like a bias, and a position bias that T5 never used.
bool is_stale(std::string_view name, size_t dimensions);

// For a token embedding, an output layer or its bias: a number that is lowest for the name under which
// named_parameters() lists tied tensors. Nothing for any other tensor.
std::optional<size_t> tie_order(std::string_view name);

// An encoder's or decoder's name for the embedding `shared`, which it is whatever tie_word_embeddings says.
bool is_alias_of_shared(std::string_view name);

// Packed weights or their scales, as GPTQ, AWQ, bitsandbytes and their like save them.
bool is_quantised(std::string_view name);

// A matrix of a LoRA adapter.
bool is_adapter(std::string_view name);

}  // namespace gradkeel::model
