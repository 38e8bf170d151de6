#pragma once

#include <string>
#include <vector>

namespace gradkeel {

// Serves a worker's ranks until SIGTERM.
int serve(const std::vector<std::string>& arguments);

// Succeeds if the sidecar answers on its socket, whatever its peers do.
int probe(const std::string& socket_path);

// Copies what the trainer's container needs: the launcher, the client library and the Python package.
int install(const std::string& folder);

}  // namespace gradkeel
