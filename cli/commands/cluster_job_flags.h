// The flags of `gradkeel submit` that set what only a cluster needs: the job's name, image, pods, variables
// and volumes. JobFlags has those that it shares with `gradkeel run`. Only the main thread uses it.
#pragma once

#include <string>
#include <vector>

#include "common/yaml/json.h"

namespace gradkeel {
class Flags;
}

namespace gradkeel::cli {

class ClusterJobFlags {
 public:
  // Adds the arguments to `flags`, which must outlive this. Call the rest after Flags::parse.
  explicit ClusterJobFlags(Flags& flags);
  ClusterJobFlags(const ClusterJobFlags&) = delete;
  ClusterJobFlags& operator=(const ClusterJobFlags&) = delete;

  // Sets the fields in a job that has a trainer. One that is not from a file is named after `folder`, unless
  // --name is given. Throws InvalidInput.
  void apply(bool is_from_file, const std::string& folder, Json& job) const;

  // Makes the API server's checks of a valid job. Returns the warnings, and throws InvalidInput.
  std::vector<std::string> check(bool is_from_file, const Json& job) const;

 private:
  void apply_to_workers(bool is_from_file, Json& job) const;
  std::string name_the_flag(const std::string& problem) const;

  const Flags& flags_;
  std::string name_;
  std::string image_;
  int replicas_ = 0;
  std::string node_;
  std::vector<std::string> variables_;
  std::vector<std::string> volumes_;
  int time_to_live_ = 0;
};

}  // namespace gradkeel::cli
