#include "cli/model/config.h"

#include <nlohmann/json.hpp>

#include "cli/model/files.h"
#include "common/error/error.h"
#include "common/text/text.h"
#include "common/yaml/entries.h"

namespace gradkeel::model {
namespace {

// A model with several parts may state a field only for its language model, under text_config.
struct ConfigVisitor : EntryVisitor {
  Action choose(const Path& path, ValueKind kind) override {
    if (path.empty()) {
      if (kind != ValueKind::kMapping)
        throw InvalidInput("must be a JSON object, with no comment or other text before it");
      is_empty = false;
      return Action::kEnter;
    }
    const std::string& key = path.back();
    if (kind == ValueKind::kMapping && (key == "quantization_config" || key == "quantization")) {
      config.is_quantised = true;
      return Action::kEnter;
    }
    if (kind == ValueKind::kMapping && key == "text_config") return Action::kEnter;
    const bool is_wanted = key == "dtype" || key == "torch_dtype" || key == "tie_word_embeddings" ||
                           key == "quant_method" || key == "base_model_name_or_path";
    return is_wanted && kind == ValueKind::kScalar ? Action::kVisit : Action::kSkip;
  }

  void visit(const Path& path, const Json& value) override {
    const std::string& key = path.back();
    if (value.is_null()) return;
    if (key == "quant_method") {
      config.quantisation_method = excerpt(value);
    } else if (key == "base_model_name_or_path") {
      config.base_model = excerpt(value);
    } else if (key == "tie_word_embeddings") {
      if (!value.is_boolean()) throw InvalidInput(cat(key, " must be true or false, not ", excerpt(value)));
      if (path.size() == 1 || !ties) ties = value.get<bool>();
    } else if (path.size() == 1 && text_at(value, {}) != "auto" && (key == "dtype" || !config.dtype)) {
      config.dtype = type_named(text_at(value, {}));
      if (!config.dtype)
        throw InvalidInput(cat(key, " must be a type, such as bfloat16, not ", excerpt(value)));
    }
  }

  Config config;
  std::optional<bool> ties;
  bool is_empty = true;
};

}  // namespace

std::optional<Config> read_config(const std::filesystem::path& file) {
  std::error_code unknown;
  if (!std::filesystem::exists(std::filesystem::symlink_status(file, unknown))) return std::nullopt;
  const std::string source = file;
  ConfigVisitor visitor;
  read_entries(read_text(file, source), source, visitor);
  if (visitor.is_empty) throw InvalidInput(cat(source, ": is empty; download it again"));
  visitor.config.ties_embeddings = visitor.ties.value_or(true);
  return std::move(visitor.config);
}

}  // namespace gradkeel::model
