#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/yaml/json.h"

namespace gradkeel {

struct Outline;

// A value of a YAML or JSON text, which remembers where its parts were written.
class Document {
 public:
  Document(int line, std::shared_ptr<const Outline> outline) : line_(line), outline_(std::move(outline)) {}

  Json value() const;

  // The line of the field that the text starts with, as in "spec.workers[0].gpus: is empty". Of a field that
  // is absent, the line of its nearest parent.
  int line_of(std::string_view path) const;

  // The entries of the list in this field, if there is one.
  std::vector<Document> items(const std::string& field) const;

 private:
  int line_;
  std::shared_ptr<const Outline> outline_;
};

// The documents of a YAML or JSON text, empty ones aside. They mean what they mean to kubectl; where that
// would be a surprise, they are refused. Throws InvalidInput with `source` and the line.
std::vector<Document> read_documents(const std::string& text, std::string_view source);

// Their values, as a JSON array.
Json parse_yaml(const std::string& text, std::string_view source);

// One document in block style, which any reader of YAML 1.1 or 1.2 takes for the same value.
std::string to_yaml(const Json& value);

}  // namespace gradkeel
