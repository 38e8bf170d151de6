#include "common/worker/placeholders.h"

#include "common/text/text.h"

namespace gradkeel {
namespace {

std::string fill_text(std::string_view text, std::string_view tag, const Environment& values) {
  const std::string ending = cat(':', tag, ')');
  std::string filled;
  for (size_t end = 0; (end = text.find(ending)) != std::string_view::npos;
       text.remove_prefix(end + ending.size())) {
    const size_t start = text.rfind("$(", end);
    if (start == std::string_view::npos) break;
    const std::string name(text.substr(start + 2, end - start - 2));
    const auto value = values.find(name);
    filled += cat(text.substr(0, start), value == values.end() ? cat("$(", name, ')') : value->second);
  }
  return cat(filled, text);
}

}  // namespace

std::string placeholder(std::string_view name, std::string_view tag) {
  return cat("$(", name, ':', tag, ')');
}

Command fill_placeholders(Command command, const Environment& values) {
  const auto tag = command.environment.extract(kPlaceholderTagVariable);
  if (!tag) return command;
  for (std::string& word : command.argv) word = fill_text(word, tag.mapped(), values);
  for (auto& [name, value] : command.environment) value = fill_text(value, tag.mapped(), values);
  return command;
}

}  // namespace gradkeel
