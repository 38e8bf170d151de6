// Service: all that a sidecar does for snapshots. It keeps the ranks' training state in memory, serves it on
// a Unix socket, and copies it to and from other pods. It never looks inside a part, and never touches a
// disk.
//
// It lasts as long as the sidecar. Any thread may call it, and no call blocks. Only a job that restarts in
// place has anything to call: its RestartThread tells it of attempts, and hands it other pods' connections.
#pragma once

#include "sidecar/snapshot/client_socket.h"

namespace gradkeel::snapshot {

class Service {
 public:
  Service(Config config, SnapshotMetrics& metrics);

  // Call it before the attempt's ranks start. It ends the copies that are under way.
  void start_attempt(AttemptMembers members) { store_.start_attempt(std::move(members)); }

  // The latest attempt, if a save that was made in it is known to be whole on all ranks.
  std::optional<int> attempt_with_whole_save() { return store_.attempt_with_whole_save(); }

  // What to check a dialler against that claims kSnapshotStream. `member` is this worker's name.
  Credentials credentials(const std::string& member) const;

  // Takes the connection of such a dialler.
  void adopt(std::unique_ptr<ByteStream> stream);

 private:
  const Config config_;
  PartStore store_;
  PartSender sender_;
  ThreadSet receivers_;
  ClientSocket socket_;
};

}  // namespace gradkeel::snapshot
