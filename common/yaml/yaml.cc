#include "common/yaml/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <sstream>

#include "common/error.h"
#include "common/text.h"

namespace gradkeel {
namespace {

constexpr size_t kMaxDepth = 100;
constexpr size_t kMaxNodes = 1'000'000;

// Kubernetes reads YAML 1.1: `yes` is true, 010 is eight, and 1_000 is a thousand.
Json plain_scalar(const std::string& text) {
  static const std::set<std::string> kTrue{"y",    "Y",    "yes", "Yes", "YES", "true",
                                           "True", "TRUE", "on",  "On",  "ON"};
  static const std::set<std::string> kFalse{"n",     "N",     "no",  "No",  "NO", "false",
                                            "False", "FALSE", "off", "Off", "OFF"};
  if (kTrue.contains(text) || kFalse.contains(text)) return kTrue.contains(text);
  if (text.find_first_of("+-.0123456789") != 0) return text;

  std::string digits = text;
  std::erase(digits, '_');
  const bool negative = digits.starts_with('-');
  if (negative || digits.starts_with('+')) digits.erase(0, 1);
  if (digits.find_first_of(".0123456789") != 0) return text;
  const char* end = digits.data() + digits.size();
  for (const auto& [prefix, base] : {std::pair{"0x", 16}, {"0o", 8}, {"0b", 2}, {"0", 8}, {"", 10}}) {
    if (!digits.starts_with(prefix)) continue;
    int64_t whole = 0;
    const auto result = std::from_chars(digits.data() + std::strlen(prefix), end, whole, base);
    if (result.ec == std::errc() && result.ptr == end && whole >= 0) return negative ? -whole : whole;
  }
  double real = 0;
  const auto result = std::from_chars(digits.data(), end, real);
  if (result.ec != std::errc() || result.ptr != end) return text;
  if (negative) real = -real;
  if (std::abs(real) < 1e15 && real == std::trunc(real)) return static_cast<int64_t>(real);
  return real;
}

// Builds JSON from parser events, since yaml-cpp's own nodes bound neither aliases nor cycles.
class Builder : public YAML::EventHandler {
 public:
  Json documents = Json::array();

  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser makes empty documents for ever when it meets a token it cannot consume.
    if (last_start_ == mark.pos) throw YAML::ParserException(mark, "unexpected character");
    last_start_ = mark.pos;
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(mark, anchor, {nullptr}); }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end())
      throw YAML::ParserException(mark, "an alias refers to a value that holds it");
    count(mark, found->second.nodes);
    add(mark, YAML::NullAnchor, found->second);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    const bool is_text = tag == "!" || tag == "tag:yaml.org,2002:str";
    add(mark, anchor, {is_text ? Json(value) : plain_scalar(value)});
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, anchor, Json::array());
  }
  void OnSequenceEnd() override { close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, anchor, Json::object());
  }
  void OnMapEnd() override { close(); }

 private:
  struct Value {
    Json json;
    size_t nodes = 1;
    size_t depth = 0;
  };
  struct Open {
    Value value;
    YAML::Mark mark;
    YAML::anchor_t anchor;
    std::optional<std::string> key;
    std::set<std::string> written_keys;
  };

  void count(const YAML::Mark& mark, size_t nodes) {
    nodes_ += nodes;
    if (nodes_ > kMaxNodes) throw YAML::ParserException(mark, "more than a million values, counting aliases");
  }

  void check_depth(const YAML::Mark& mark, size_t depth) const {
    if (open_.size() + depth > kMaxDepth) throw YAML::ParserException(mark, "nested more than 100 deep");
  }

  void open(const YAML::Mark& mark, YAML::anchor_t anchor, Json empty) {
    check_depth(mark, 1);
    open_.push_back({{std::move(empty), 1, 1}, mark, anchor});
  }

  void close() {
    Open closed = std::move(open_.back());
    open_.pop_back();
    add(closed.mark, closed.anchor, std::move(closed.value));
  }

  void add(const YAML::Mark& mark, YAML::anchor_t anchor, Value value) {
    count(mark, anchor == YAML::NullAnchor ? 1 : value.nodes);
    check_depth(mark, value.depth);
    if (anchor != YAML::NullAnchor) anchors_.insert_or_assign(anchor, value);
    if (open_.empty()) {
      if (!value.json.is_null()) documents.push_back(std::move(value.json));
      return;
    }
    Open& parent = open_.back();
    parent.value.nodes += value.nodes;
    parent.value.depth = std::max(parent.value.depth, value.depth + 1);
    if (parent.value.json.is_array()) {
      parent.value.json.push_back(std::move(value.json));
    } else if (const auto key = std::exchange(parent.key, std::nullopt); !key) {
      if (value.json.is_structured()) throw YAML::ParserException(mark, "a key must be text");
      parent.key = value.json.is_string() ? value.json.get<std::string>() : value.json.dump();
      if (!parent.written_keys.insert(*parent.key).second) {
        throw YAML::ParserException(mark, cat("the key \"", *parent.key, "\" appears twice"));
      }
    } else if (*key == "<<") {
      merge(mark, parent.value.json, value.json);
    } else {
      parent.value.json[*key] = std::move(value.json);
    }
  }

  static void merge(const YAML::Mark& mark, Json& target, const Json& source) {
    if (source.is_array()) {
      for (const Json& item : source) merge(mark, target, item);
    } else if (source.is_object()) {
      target.insert(source.begin(), source.end());
    } else {
      throw YAML::ParserException(mark, "<< takes a mapping or a list of mappings");
    }
  }

  std::vector<Open> open_;
  std::map<YAML::anchor_t, Value> anchors_;
  size_t nodes_ = 0;
  int last_start_ = -1;
};

}  // namespace

Json parse_yaml(const std::string& text, std::string_view source) {
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    Builder builder;
    while (parser.HandleNextDocument(builder)) {
    }
    return std::move(builder.documents);
  } catch (const YAML::Exception& error) {
    throw InvalidInput(cat(source, ", line ", error.mark.line + 1, ": ", error.msg));
  }
}

}  // namespace gradkeel
