#include "common/text/printable.h"

#include "common/text/unicode.h"

namespace gradkeel {
namespace {

bool is_control(char32_t code_point) {
  return (code_point < ' ' && code_point != '\n' && code_point != '\t') ||
         (code_point >= 0x7F && code_point < 0xA0);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    // An invalid byte counts as a zero byte.
    const auto [code_point, bytes] = first_character(text).value_or(Character{.bytes = 1});
    if (is_control(code_point)) {
      out.append(bytes, '?');
    } else {
      out += text.substr(0, bytes);
    }
    text.remove_prefix(bytes);
  }
  return out;
}

}  // namespace gradkeel
