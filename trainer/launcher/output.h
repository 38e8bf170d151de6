// Output: carries the children's standard output and error to this process's own. It reads their pipes,
// merges the lines in a Console, and writes them through an OutputQueue. Children drives it from its
// poll loop, on the only thread. No call blocks: while the reader lags, the children's pipes fill and they
// wait.
#pragma once

#include <poll.h>

#include <list>
#include <map>
#include <string>
#include <vector>

#include "common/os/fd.h"
#include "trainer/launcher/child_observer.h"
#include "trainer/launcher/console.h"
#include "trainer/launcher/output_queue.h"
#include "trainer/launcher/tail.h"

namespace gradkeel {

class Output {
 public:
  Output();

  // From now on it is told of all the output too. It must outlive this.
  void observe(ChildObserver& observer) { observer_ = &observer; }

  // What a child should write to in place of `fd`, which is 1 or 2. It is a terminal if `fd` is one,
  // so that programs draw their progress bars and colours as they would on their own. An earlier
  // child of that name must have ended.
  Fd open(const std::string& name, int fd);

  void add_to_poll(std::vector<pollfd>& entries) const;

  // Reads and writes whatever is ready.
  void forward_ready();

  // Reads all that is left, unfinished lines too. Go on calling forward_ready() until written().
  void finish();
  bool written() const { return pending_.empty(); }

  // Whether the reader has gone, as `head` does.
  bool reader_gone() const { return pending_.reader_gone(); }

  // The last lines that a child has written, up to this moment.
  std::string last_lines(const std::string& name);

  // Of all the children's output so far.
  uint64_t bytes_read() const { return bytes_read_; }

  // Whether the children have to wait for the reader.
  bool is_full() const { return pending_.full(); }

  // Call show_prompt() when output has paused. While a debugger is expected to prompt, that comes before any
  // other unfinished line, and is shown even in a pipe.
  void expect_prompt(bool expects) { expects_prompt_ = expects; }
  void show_prompt() { expects_prompt_ ? console_.show_latest_prompt() : console_.show_prompt(); }

  // Prints one of gradkeel's own messages, without any control character that it quotes.
  void report(const std::string& line);

 private:
  struct Stream {
    Fd from;
    Console::Source* source;
    Tail* tail;
    std::string name;
  };

  bool read_streams();

  ChildObserver* observer_ = nullptr;
  OutputQueue pending_;
  Console console_;
  Console::Source& own_;
  std::map<std::pair<std::string, int>, Console::Source*> sources_;  // by name and fd
  std::map<std::string, Tail> tails_;
  std::list<Stream> streams_;
  uint64_t bytes_read_ = 0;
  bool expects_prompt_ = false;
};

}  // namespace gradkeel
