#include "cli/model/loaded_model.h"

#include <algorithm>
#include <array>
#include <set>
#include <tuple>

#include "cli/model/config.h"
#include "cli/model/folder.h"
#include "cli/model/model.h"
#include "cli/model/tensor_names.h"
#include "common/error/error.h"
#include "common/placement/rules.h"
#include "common/text/text.h"

namespace gradkeel::model {
namespace {

constexpr const char* kListInstead =
    "list the loaded model's tensors with requires_grad, as gradkeel plan --help shows";

// Every floating-point type of fewer bytes is a quantised one.
bool is_plain_float(ElementType type) { return type.kind == NumberKind::kFloat && type.bytes >= 2; }

InvalidInput only_an_adapter(const std::filesystem::path& file) {
  const std::string base =
      read_config(file.parent_path() / "adapter_config.json").value_or(Config{}).base_model;
  return InvalidInput(cat(file.string(),
                          ": is only an adapter, and most of the memory goes to its base model",
                          base.empty() ? "" : " ", base,
                          "; plan that one for full fine-tuning, or for the adapter's, ", kListInstead));
}

InvalidInput quantised(const std::string& file, const std::string& evidence) {
  return InvalidInput(
      cat(file, ": is quantised (", evidence,
          "), and such weights cannot be trained; plan the unquantised model, or for an adapter on top "
          "of this one, ",
          kListInstead));
}

void require_trainable(const std::filesystem::path& file, const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    if (is_adapter(tensor.name)) throw only_an_adapter(file);
    const bool is_packed = tensor.name.ends_with(".weight") && !is_plain_float(tensor.type) &&
                           tensor.type.kind != NumberKind::kComplex;
    if (is_packed || is_quantised(tensor.name)) throw quantised(file, "see the tensor " + tensor.name);
  }
}

// Moves the tensors for which `is_wanted` holds out of `tensors`.
std::vector<Tensor> take_out(std::vector<Tensor>& tensors, const auto& is_wanted) {
  const auto wanted = std::ranges::partition(tensors, [&](const Tensor& each) { return !is_wanted(each); });
  std::vector<Tensor> taken(std::move_iterator(wanted.begin()), std::move_iterator(wanted.end()));
  tensors.erase(wanted.begin(), wanted.end());
  return taken;
}

// Transformers ties two saved tensors if the config allows that and their values are equal.
std::vector<Tensor> take_tied_copies(std::vector<Tensor>& tensors, bool ties_embeddings) {
  std::vector<Tensor> candidates = take_out(tensors, [](const Tensor& each) { return each.digest != 0; });
  std::ranges::sort(candidates, {}, [](const Tensor& each) {
    return std::pair(tie_order(each.name).value_or(0), std::string_view(each.name));
  });
  std::set<std::tuple<uint64_t, uint64_t, uint64_t>> seen;
  std::vector<Tensor> copies;
  for (Tensor& tensor : candidates) {
    const bool is_repeated = !seen.emplace(tensor.count, tensor.rows, tensor.digest).second;
    const bool is_copy = is_repeated && (ties_embeddings || is_alias_of_shared(tensor.name));
    (is_copy ? copies : tensors).push_back(std::move(tensor));
  }
  return copies;
}

void convert(LoadedModel& model, std::optional<ElementType> type) {
  uint64_t total = 0;
  for (Tensor& tensor : model.tensors) {
    if (type && is_plain_float(*type) && is_plain_float(tensor.type)) tensor.type = *type;
    total += tensor.bytes();
    if (total > placement::kMaxBytes)
      throw InvalidInput(cat("with ", tensor.name, " the tensors' size overflows: it must be at most 1Ei"));
  }
}

}  // namespace

Precision precision_named(const std::string& name) {
  const std::string word = lower_case(name);
  if (word == "auto") return {};
  // The second name of each is PyTorch's, and the third Lightning's.
  constexpr auto kPlain = std::to_array<std::array<std::string_view, 3>>(
      {{"fp32", "float32", "32-true"}, {"bf16", "bfloat16", "bf16-true"}, {"fp16", "float16", "16-true"}});
  for (const auto& names : kPlain) {
    if (std::ranges::find(names, word) != names.end())
      return {.name = std::string(names[0]), .type = type_named(std::string(names[0]))};
  }
  if (word == "bf16-mixed" || word == "fp16-mixed" || word == "16-mixed")
    return {
        .name = word == "bf16-mixed" ? word : "fp16-mixed", .type = type_named("fp32"), .autocasts = true};
  throw InvalidInput(cat("must be one of auto, fp32, bf16, fp16, bf16-mixed, fp16-mixed, not \"", name, '"'));
}

LoadedModel load(const std::string& path, const Precision& precision) {
  std::error_code unknown;
  const std::filesystem::path file = path != "-" && std::filesystem::is_directory(path, unknown)
                                         ? find_weights(path)
                                         : std::filesystem::path(path);
  if (file.stem() == "adapter_model") throw only_an_adapter(file);
  if (is_shard(file)) throw InvalidInput(cat(path, ": is only one shard of a model; give its folder"));

  // The config is read first, since quantised weights may have types that cannot be read.
  const bool is_saved_weights = lower_case(file.filename()).find(".safetensors") != std::string::npos;
  const std::optional<Config> config =
      is_saved_weights ? read_config(file.parent_path() / "config.json") : std::nullopt;
  if (config && config->is_quantised) {
    const std::string& method = config->quantisation_method;
    throw quantised(file, method.empty() ? "config.json says so" : "config.json has the method " + method);
  }
  LoadedModel model{.file = path == "-" ? "standard input" : file.string(), .tensors = read(file)};
  if (is_saved_weights) require_trainable(file, model.tensors);
  if (config) {
    model.stale = take_out(model.tensors, [](const Tensor& each) { return each.role == Role::kStale; });
    model.tied = take_tied_copies(model.tensors, config->ties_embeddings);
  }
  convert(model, precision.type || !config ? precision.type : config->dtype);
  return model;
}

}  // namespace gradkeel::model
