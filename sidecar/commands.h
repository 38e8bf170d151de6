// The subcommands of gradkeel-sidecar. main.cc calls one of them, on the main thread. It returns the exit
// code, or throws.
#pragma once

#include <string>
#include <vector>

namespace gradkeel {

// Serves a worker's ranks until SIGTERM.
int serve(const std::vector<std::string>& arguments);

// Succeeds if the sidecar answers on its socket, whatever its peers do.
int probe(const std::string& socket_path);

// As a rank, sums a number with the others and checks the result: the job of `helm test`.
int self_test();

// Copies what the trainer's container needs: the launcher, the client library and the Python package.
// `with_sidecar` adds the sidecar and its libraries, for a launcher that starts it in that container.
int install(const std::string& folder, bool with_sidecar);

// Unpacks a job's code into `folder`. The archive is the files 0, 1 and so on of the folder `parts`.
void unpack_code(const std::string& parts, const std::string& folder);

}  // namespace gradkeel
