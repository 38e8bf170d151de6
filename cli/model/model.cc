#include "cli/model/model.h"

#include <nlohmann/json.hpp>
#include <set>

#include "cli/model/files.h"
#include "cli/model/safetensors.h"
#include "common/error/error.h"
#include "common/text/text.h"
#include "common/yaml/entries.h"

namespace gradkeel::model {
namespace {

constexpr const char* kEntry = "{name: fc.weight, shape: [10, 64], dtype: float32}";

auto naming(const std::string& source, const auto& action) {
  try {
    return action();
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat(source, ": ", error.what()));
  }
}

Tensor read_entry(const Json& entry, size_t number) {
  if (!entry.is_object()) throw InvalidInput(cat("entry ", number, " must be a mapping, such as ", kEntry));
  for (auto field = entry.begin(); field != entry.end(); ++field) {
    if (const std::string& key = field.key();
        key != "name" && key != "shape" && key != "dtype" && key != "requires_grad")
      throw InvalidInput(cat("entry ", number, " has the unknown field \"", key,
                             "\"; the fields are name, shape, dtype and requires_grad"));
  }
  // A store's keys may be integers.
  const Json& given = at(entry, {"name"});
  std::string name = given.is_number_integer() ? to_text(given) : text_at(given, {});
  if (name.empty()) {
    throw InvalidInput(cat("entry ", number, " needs a name",
                           given.is_null() || given.is_string() ? "" : " that is text; put it in quotes"));
  }
  return read_tensor(std::move(name), entry);
}

InvalidInput not_a_model(std::string_view prefix = "") {
  return InvalidInput(cat(prefix,
                          "must be a model's folder, a .safetensors file, an index with a weight_map, or a "
                          "list of entries such as ",
                          kEntry));
}

// Collects a list's tensors, or an index's weight_map.
struct ModelVisitor : EntryVisitor {
  Action choose(const Path& path, ValueKind kind) override {
    if (path.empty()) {
      if (document) throw InvalidInput("a second document starts here; the file must hold one document");
      if (kind == ValueKind::kScalar) throw not_a_model();
      document = kind;
      return Action::kEnter;
    }
    if (document == ValueKind::kList || path.size() == 2) return Action::kVisit;
    if (path[0] != "weight_map") return Action::kSkip;
    if (index) throw InvalidInput("the key \"weight_map\" appears twice; remove one");
    if (kind != ValueKind::kMapping) throw InvalidInput("weight_map must map each tensor's name to its file");
    index.emplace();
    return Action::kEnter;
  }

  void visit(const Path& path, const Json& entry) override {
    if (!index) return tensors.push_back(read_entry(entry, tensors.size() + 1));
    std::string file = text_at(entry, {});
    if (!file.ends_with(".safetensors")) {
      throw InvalidInput(
          cat("weight_map must put ", path[1], " in a .safetensors file, not in ", excerpt(entry)));
    }
    index->push_back({std::move(file), path[1]});
  }

  std::optional<ValueKind> document;
  std::vector<Tensor> tensors;
  std::optional<std::deque<IndexEntry>> index;
};

std::vector<Tensor> read_list_or_index(const std::filesystem::path& path, const std::string& source) {
  ModelVisitor model;
  read_entries(read_text(path, source), source, model);
  if (model.index)
    return naming(source, [&] { return read_shards(std::move(*model.index), path.parent_path()); });
  if (model.document == ValueKind::kMapping) throw not_a_model(source + ": ");
  return std::move(model.tensors);
}

}  // namespace

std::vector<Tensor> read(const std::string& path) {
  const std::string source = path == "-" ? "standard input" : path;
  const std::filesystem::path file(path);
  const std::string extension = lower_case(file.extension());
  if (std::set<std::string>{".bin", ".ckpt", ".gguf", ".onnx", ".pt", ".pth"}.contains(extension))
    throw InvalidInput(
        cat(source, ": this format is not read; save the model as .safetensors, or list its tensors"));
  std::vector<Tensor> tensors = extension == ".safetensors"
                                    ? naming(source, [&] { return read_safetensors(file); })
                                    : read_list_or_index(file, source);
  if (tensors.empty()) throw InvalidInput(cat(source, ": has no tensors"));
  return tensors;
}

}  // namespace gradkeel::model
