#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "common/fd.h"
#include "sidecar/launcher/console.h"

namespace gradkeel {

// Carries children's output to this process's own, through a Console.
class Output {
 public:
  Output();

  // What a child should write to in place of `fd`, which is 1 or 2. It is a terminal if `fd` is one,
  // so that programs draw their progress bars and colours as they would on their own.
  Fd open(const std::string& name, int fd);

  void watch(std::vector<pollfd>& entries) const;

  // Passes on what has come. False if nothing had.
  bool pump();

  // Passes on all that is left, unfinished lines too.
  void finish();

  void show_prompt() { console_.show_prompt(); }
  void say(const std::string& line);

 private:
  struct Stream {
    Fd from;
    Console::Source* source;
  };

  Console console_;
  Console::Source& own_;
  std::list<Stream> streams_;
};

}  // namespace gradkeel
