// Debuggers: the ranks that are at a debugger's prompt. It lends them the launcher's standard input, one at a
// time. The Supervisor has one for each attempt, and drives it from its poll loop. No call blocks.
//
// A rank connects to the socket at its sidecar's path plus ".debugger", and sends one request, after a byte
// that is not used. trainer/python/gradkeel/_debugger.py is that side.
//
//   prompt NAME   In its turn it gets a message with the input's descriptor. It disconnects when it goes on.
//   pause NAME    The same for a debugger that has its own input, so there is no turn and no answer.
//   since         The answer is the milliseconds since any rank of the job was in a debugger, or empty for
//   never.
#pragma once

#include <termios.h>

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "common/ipc/channel.h"
#include "trainer/launcher/output.h"

namespace gradkeel {

class Debuggers {
 public:
  Debuggers(Output& output, bool is_on_cluster) : output_(output), is_on_cluster_(is_on_cluster) {}
  Debuggers(const Debuggers&) = delete;
  ~Debuggers();

  // For the ranks of the sidecar at that path.
  void listen(const std::string& socket_path);

  // Call serve() when one of these descriptors has input, and at next_turn().
  void add_descriptors(std::vector<int>& fds) const;
  Deadline next_turn() const { return kept_until_; }
  void serve();

  // Whether a rank of this launcher is at a prompt, or waits for one.
  bool any() const;

  // What the sidecars say of the whole job.
  void set_job_debugging(bool is_debugging);

  // pdb takes SIGINT for a request to show its prompt. So from now on, a process at a prompt gets SIGTERM.
  void stop() { is_stopping_ = true; }

 private:
  struct Client {
    enum class State : uint8_t { kNew, kWaiting, kHasInput, kPausing };

    Channel channel;
    State state = State::kNew;
    std::string name;
    bool was_stopped = false;
  };

  bool receive(Client& client);
  std::string time_since_debugging() const;
  void pass_input_on();
  void announce(const Client& client);
  void take_input_back();

  Output& output_;
  const bool is_on_cluster_;
  std::vector<Fd> listeners_;
  std::list<Client> clients_;  // in the order of their arrival
  std::string last_holder_;
  Deadline kept_until_ = kNever;  // for that rank, which may only be stepping to its next line
  std::optional<termios> modes_;  // the terminal's, when it was lent
  Deadline debugged_until_ = {};  // zero: never; kNever: a rank of the job still is
  bool is_stopping_ = false;
};

}  // namespace gradkeel
