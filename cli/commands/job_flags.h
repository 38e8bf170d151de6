// The arguments of `gradkeel run` and `submit` that describe the job: a file or a command, and the flags that
// set its fields. They become a TrainingJob and go through its validation, so a rule is written once.
// Problems and warnings are reworded to name the flag. Only the main thread uses it.
//
// To add a flag for a field of the spec, add a member here, and a line each to the constructor and to
// spec_from_flags(). A flag that changes the LocalJob instead needs a line in make_document() too.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/commands/placement_flags.h"
#include "cli/local/local_job.h"
#include "operator/api/training_job.h"

namespace gradkeel::cli {

class JobFlags {
 public:
  // Adds the arguments to `flags`, which must outlive this. Call the rest after Flags::parse.
  explicit JobFlags(Flags& flags);
  JobFlags(const JobFlags&) = delete;
  JobFlags& operator=(const JobFlags&) = delete;

  bool has_file() const { return !file_.empty(); }

  // Whether a file or a flag says what the ranks are. If not, use_gpus() can, as --gpus would.
  bool has_ranks() const { return has_file() || !rank_flags().empty(); }
  void use_gpus(std::string gpus);

  // The job, but for its placement flags. Throws InvalidInput.
  LocalJob make_job();

  // Applies the placement flags, which under Slurm must wait until the job's size is known. Returns the
  // warnings that the flags bring. Throws InvalidInput.
  std::vector<std::string> finish(LocalJob& job);

  // In place of those two: the job as a document for a cluster. `complete` adds what only a cluster needs,
  // before the job is validated. Throws InvalidInput.
  Json make_document(const std::function<void(Json&)>& complete, std::vector<std::string>& warnings);

 private:
  std::vector<std::string> rank_flags() const;
  Json spec_from_flags() const;
  void apply_flags(Json job);
  gpu::Request requested_gpus() const;
  Json job_for_command(const gpu::Request& request) const;
  void refuse_flags_beside_file(bool takes_command) const;
  Json document_from_command() const;
  Json document_from_file() const;
  LocalJob job_from_command();
  LocalJob job_from_file();
  std::string name_the_flag(const std::string& finding) const;

  const Flags& flags_;
  std::string file_;
  std::vector<std::string> command_;
  std::string gpus_;
  int gpu_count_ = 0;
  int cpu_ranks_ = 0;
  std::string launch_;
  bool pass_local_rank_ = false;
  std::string gpu_visibility_;
  std::string aggregation_;
  bool intercept_ = false;
  bool check_gradients_ = false;
  bool no_watch_ = false;
  bool mps_ = false;
  std::string compression_;
  std::string encryption_;
  PlacementFlags placement_;
  int hang_timeout_ = 0;
  int stall_timeout_ = 0;
  int start_timeout_ = 0;
  int max_restarts_ = 0;
  bool no_standby_ = false;

  api::TrainingJob job_;                    // with the flags applied
  std::vector<std::string> file_warnings_;  // those that the file has without them
};

}  // namespace gradkeel::cli
