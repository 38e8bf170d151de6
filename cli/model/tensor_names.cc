#include "cli/model/tensor_names.h"

#include <algorithm>
#include <array>
#include <span>

namespace gradkeel::model {
namespace {

constexpr auto kBufferNames = std::to_array<std::string_view>(
    {// batch norm
     "running_mean", "running_var",
     // positions and masks
     "inv_freq", "cos_cached", "sin_cached", "freqs_cis", "position_ids", "token_type_ids",
     "relative_position_index", "relative_coords_table", "attn_mask", "causal_mask", "_float_tensor",
     // the routers of mixtures of experts
     "e_score_correction_bias", "expert_bias",
     // codebooks that are updated by averaging
     "embed_avg", "embed_sum", "cluster_size", "cluster_usage",
     // BART, and the loss of DETR's family
     "final_logits_bias", "encoder.version", "decoder.version", "empty_weight"});

constexpr auto kMaskNames =
    std::to_array<std::string_view>({"attn.bias", "attention.bias", "crossattention.bias"});

constexpr auto kTiedNames = std::to_array<std::string_view>(
    {// embeddings
     "shared.weight", "encoder.embed_tokens.weight", "embed_tokens.weight", "wte.weight",
     "word_embeddings.weight", "tok_embeddings.weight", "embed_in.weight", "embeddings.weight",
     // output layers
     "lm_head.weight", "generator_lm_head.weight", "decoder.weight", "proj_out.weight", "embed_out.weight",
     "output_projection.weight", "vocab_projector.weight",
     // their biases
     "predictions.bias", "lm_head.bias", "decoder.bias"});

constexpr auto kQuantisedNames =
    std::to_array<std::string_view>({"qweight", "qzeros", "absmax", "quant_map", "SCB", "weight_packed",
                                     "weight_scale", "weight_scale_inv", "gate_up_proj_blocks"});

// The index of the first ending that is the whole name, or all that follows one of its dots.
std::optional<size_t> find_ending(std::string_view name, std::span<const std::string_view> endings) {
  const auto found = std::ranges::find_if(endings, [&](std::string_view ending) {
    return name.ends_with(ending) && (name == ending || name[name.size() - ending.size() - 1] == '.');
  });
  return found == endings.end() ? std::nullopt : std::optional<size_t>(found - endings.begin());
}

}  // namespace

bool is_known_buffer(std::string_view name) { return find_ending(name, kBufferNames).has_value(); }

bool is_stale(std::string_view name, size_t dimensions) {
  return name.ends_with(".masked_bias") ||
         name.ends_with(".EncDecAttention.relative_attention_bias.weight") ||
         (dimensions == 4 && find_ending(name, kMaskNames).has_value());
}

std::optional<size_t> tie_order(std::string_view name) { return find_ending(name, kTiedNames); }

bool is_alias_of_shared(std::string_view name) {
  constexpr auto kAliases =
      std::to_array<std::string_view>({"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"});
  return find_ending(name, kAliases).has_value();
}

bool is_quantised(std::string_view name) { return find_ending(name, kQuantisedNames).has_value(); }

bool is_adapter(std::string_view name) { return name.ends_with(".lora_A.weight"); }

}  // namespace gradkeel::model
