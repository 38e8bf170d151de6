// The exit program: `python -m gradkeel._snapshots`, which writes a Checkpointer's last save from the
// sidecar's memory to disk, or hands it to a pod that stays. docs/lifecycle.md says when it runs and for how
// long.
//
// The launcher and `gradkeel run` call these on their only thread, after the last attempt and before they
// stop the sidecars. Nothing that happens here changes how the job has ended.
#pragma once

#include <string>
#include <vector>

#include "trainer/launcher/children.h"

namespace gradkeel {

struct ExitProgram {
  std::string name;  // it prefixes the output
  std::string socket_path;
  Command command;  // whose first word is left empty, for the interpreter
};

// Tells the sidecar that its pod is going away. Call it as soon as that is known: until then, another pod's
// exit program may count on this one to keep its save. It never blocks.
void refuse_hand_overs(const std::string& socket_path);

// Empty unless a rank of the worker has made a Checkpointer. `command` is the job's. `job_goes_on` says that
// other pods may stay, and take the save over.
std::optional<ExitProgram> find_exit_program(const WorkerConfig& config, const WorkerRuntime& runtime,
                                             Command command, bool job_goes_on);

// Ends what is left of the ranks and the standbys, runs the programs side by side, and waits for them. One
// that fails, or whose sidecar does not answer, gets a line in the output. With no program it does nothing.
//
// A signal to stop leaves them `grace`, counted from the signal or from this call, whichever is later. A
// Ctrl-C after such a signal ends them at once.
void run_exit_programs(Children& children, const std::vector<ExitProgram>& programs,
                       std::chrono::seconds grace);

}  // namespace gradkeel
