#include "operator/api/references.h"

#include <nlohmann/json.hpp>

#include "common/error/error.h"
#include "common/text/printable.h"
#include "common/text/unicode.h"
#include "common/worker/placeholders.h"
#include "operator/api/field.h"

namespace gradkeel::api {
namespace {

// The texts that a kubelet expands.
std::vector<std::string*> expanded_texts(Json& container) {
  std::vector<std::string*> texts;
  for (const char* list : {"command", "args", "env"}) {
    if (!at(container, {list}).is_array()) continue;
    for (Json& entry : container[list]) {
      Json& text = entry.contains("value") ? entry["value"] : entry;
      if (text.is_string()) texts.push_back(text.get_ptr<std::string*>());
    }
  }
  return texts;
}

}  // namespace

std::string replace_references(std::string_view text,
                               const std::function<std::optional<std::string>(const std::string&)>& replace) {
  std::string replaced;
  while (!text.empty()) {
    size_t length = text.starts_with("$$") ? 2 : 1;
    std::optional<std::string> value;
    if (text.starts_with("$(")) {
      const size_t close = text.find(')');
      if (close == std::string_view::npos) break;
      value = replace(std::string(text.substr(2, close - 2)));
      length = close + 1;
    }
    replaced += value ? std::string_view(*value) : text.substr(0, length);
    text.remove_prefix(length);
  }
  return cat(replaced, text);
}

std::string escape_dollars(std::string_view text) {
  std::string escaped;
  for (const char letter : text) escaped.append(letter == '$' ? 2 : 1, letter);
  return escaped;
}

std::string as_literal(std::string_view word, std::string_view what) {
  if (valid_utf8_prefix(word).size() != word.size())
    throw InvalidInput(cat(what, ": \"", printable(word), "\" is not UTF-8, which a job on a cluster needs"));
  return escape_dollars(word);
}

std::set<std::string> outside_references(const Json& container) {
  std::set<std::string> names;
  Json copy = container;
  for (const std::string* text : expanded_texts(copy)) {
    replace_references(*text, [&](const std::string& name) {
      names.insert(name);
      return std::nullopt;
    });
  }
  for (const Json& variable : at(container, {"env"})) names.erase(text_at(variable, {"name"}));
  return names;
}

bool is_rank_variable(const TrainingJob& job, std::string_view name) {
  if (one_of(name, {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT",
                    "GRADKEEL_ATTEMPT"}))
    return true;
  return job.per_pod ? one_of(name, {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR",
                                     "PET_MASTER_PORT"})
                     : one_of(name, {"RANK", "LOCAL_RANK"});
}

Json resolve_rank_references(const TrainingJob& job, const std::map<std::string, std::string>& known) {
  Json trainer = job.trainer();
  const std::set<std::string> names = outside_references(trainer);
  std::string tag;
  const auto resolve = [&](const std::string& name) -> std::optional<std::string> {
    if (!names.contains(name) || !is_rank_variable(job, name)) return std::nullopt;
    if (const auto value = known.find(name); value != known.end()) return value->second;
    // The trainer's own text cannot hold its hash, and no Secret holds it by chance.
    if (tag.empty()) tag = to_hex(bytes_of(stable_hash(job.uid + to_text(job.trainer()))));
    return placeholder(name, tag);
  };
  for (std::string* text : expanded_texts(trainer)) *text = replace_references(*text, resolve);
  if (!tag.empty()) trainer["env"].push_back({{"name", kPlaceholderTagVariable}, {"value", tag}});
  return trainer;
}

}  // namespace gradkeel::api
