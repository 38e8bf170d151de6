#include "trainer/launcher/console.h"

#include <utility>

namespace gradkeel {
namespace {

constexpr size_t kLongestLine = size_t{1} << 20;
constexpr size_t kLongestRepeatedLine = 512;

}  // namespace

Console::Source& Console::add_source(std::string prefix, int fd, bool terminal) {
  return sources_.emplace_back(std::move(prefix), fd, terminal);
}

void Console::feed(Source& source, std::string_view text) {
  std::string out;
  for (const char letter : text) {
    if (letter == '\n') {
      finish_line(source, out);
    } else if (letter == '\r') {
      source.returned = true;
    } else {
      if (std::exchange(source.returned, false)) {
        if (!source.line.empty()) show(source, out);
        source.line.clear();
        source.shown = 0;
        source.redrawn = true;
      }
      if (source.line.size() == kLongestLine) finish_line(source, out);
      source.line += letter;
    }
  }
  if (source.redrawn || source.returned || open_ == &source) show_unfinished(source, out);
  if (!source.line.empty() && !source.redrawn && !source.returned) latest_prompt_ = &source;
  write_(source.fd, out);
}

void Console::end(Source& source) {
  if (!source.line.empty()) feed(source, "\n");
}

void Console::show_prompt() {
  for (Source& source : sources_) {
    if (open_ != nullptr || !source.terminal) continue;
    std::string out;
    show_unfinished(source, out);
    write_(source.fd, out);
  }
}

void Console::show_latest_prompt() {
  if (latest_prompt_ == nullptr) return;
  std::string out;
  show_unfinished(*latest_prompt_, out);
  write_(latest_prompt_->fd, out);
}

// A line that has given way is written again from its start, so a long one waits until it has doubled.
void Console::show_unfinished(Source& source, std::string& out) {
  const size_t size = source.line.size();
  if (size > 0 && (open_ == &source || size <= kLongestRepeatedLine || size >= 2 * source.shown))
    show(source, out);
}

void Console::show(Source& source, std::string& out) {
  if (open_ != &source) {
    // The interrupted line is kept, and written again whole when it goes on.
    if (open_ != nullptr) write_(open_->fd, open_->terminal ? "\r\033[K" : "\n");
    open_ = &source;
    source.shown = 0;
  }
  if (source.shown == 0) out += (source.redrawn ? "\r" : "") + source.prefix;
  out.append(source.line, std::exchange(source.shown, source.line.size()));
}

void Console::finish_line(Source& source, std::string& out) {
  show(source, out);
  out += '\n';
  open_ = nullptr;
  source.line.clear();
  source.shown = 0;
  source.redrawn = source.returned = false;
}

}  // namespace gradkeel
