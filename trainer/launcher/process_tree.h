// Signals and descendants of a supervising process. The launcher and `gradkeel run` use these to make sure
// that no process outlives a run. They act on the whole process, which must have only one thread.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <string>
#include <vector>

namespace gradkeel {

// The signal that the child of run_in_child gets when its parent dies.
inline constexpr int kParentDied = SIGPWR;

// Whether a supervisor stops its ranks for that signal, of those that it acts on.
bool asks_to_stop(int signal);

// Blocks the signals that a supervisor acts on, and makes this process the parent of its descendants'
// orphans.
sigset_t become_supervisor();

// Without the `spared` and their own descendants.
std::vector<pid_t> descendants(const std::vector<pid_t>& spared = {});
std::string process_name(pid_t process);
std::vector<std::string> command_line(pid_t process);

// Kills every descendant, and waits a bounded time for them to go.
void kill_descendants();

struct ChildResult {
  int code = 0;
  bool was_told_to_stop = false;
};

// Runs `supervise` in a child, passes signals on to it, and returns how it ended. Whichever of the two
// is killed outright, the other ends all their descendants and calls `clean_up`. The parent calls
// `after_fork` first, to close what only the child is to hold.
ChildResult run_in_child(const std::function<int()>& supervise, const std::function<void()>& after_fork,
                         const std::function<void()>& clean_up);

}  // namespace gradkeel
