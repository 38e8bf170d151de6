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

  void show_prompt() { console_.show_prompt(); }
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
};

}  // namespace gradkeel
