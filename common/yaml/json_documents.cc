#include <sstream>

#include "common/yaml/outline.h"

// JSON is not left to the YAML parser, which knows neither surrogate pairs nor one value after another.
namespace gradkeel {
namespace {

class JsonEvents {
 public:
  explicit JsonEvents(const std::string& text) : text_(text), stream_(text) {}

  bool read_values() {
    while (!(stream_ >> std::ws).eof()) {
      if (stream_.peek() != '{' && stream_.peek() != '[') return false;
      if (!Json::sax_parse(stream_, this, Json::input_format_t::json, /*strict=*/false)) return false;
    }
    return true;
  }

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(int64_t value) { return scalar(value); }
  bool number_unsigned(uint64_t value) { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) { return scalar(value); }
  bool string(std::string& value) { return scalar(value); }
  bool key(std::string& name) { return scalar(name); }
  bool start_object(size_t /*size*/) { return open(Json::object()); }
  bool start_array(size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return end_array(); }
  bool end_array() {
    builder.close();
    return true;
  }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  static bool parse_error(size_t /*place*/, const std::string& /*token*/, const Json::exception& /*error*/) {
    return false;
  }

  OutlineBuilder builder;

 private:
  bool scalar(Json value) {
    builder.scalar(line(), std::move(value));
    return true;
  }

  bool open(Json empty) {
    builder.open(line(), std::move(empty));
    return true;
  }

  // Without the last letter read, which after a number is the one beyond it.
  int line() {
    const std::streamoff read = stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    for (; counted_ + 1 < read; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  const std::string& text_;
  std::istringstream stream_;
  std::streamoff counted_ = 0;
  int line_ = 1;
};

}  // namespace

std::optional<std::vector<Document>> read_json_documents(const std::string& text) {
  JsonEvents events(text);
  if (!events.read_values()) return std::nullopt;
  return std::move(events.builder.documents);
}

}  // namespace gradkeel
