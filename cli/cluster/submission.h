// Creates a TrainingJob together with the Secrets that hold its code, and deletes one. The main thread calls
// it, before it has started any other.
//
// The job is created first, so that each Secret has the job as its owner from the start. Kubernetes then
// deletes the code with the job, however this process ends. A pod that is quicker than the upload waits for
// its volume.
#pragma once

#include <string>
#include <string_view>

#include "cli/cluster/connection.h"

namespace gradkeel::cluster {

// Sets the job's spec.code to new names, as many as the archive needs Secrets.
void name_code_secrets(std::string_view archive, Json& job);

// Returns the job as it was stored. The archive is empty, or the one that name_code_secrets() was given. If
// the upload fails or a signal interrupts it, the job is deleted again. Throws InvalidInput for a name that
// is taken, a job that is refused as invalid, or no cluster.
Json create_job(const Connection& connection, const Json& job, std::string_view archive);

// `job` is as it was stored. A later job of the same name is left alone.
void delete_job(const Connection& connection, const Json& job);

}  // namespace gradkeel::cluster
