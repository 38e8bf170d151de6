#include "operator/decide/spec_edits.h"

#include "operator/decide/simulated_job.h"

namespace gradkeel::control {
namespace {

TEST(SpecEdits, OnlyAStoredPhaseShowsThatAnEarlierReleaseBeganTheJob) {
  const auto is_marked = [](const std::string& status) {
    Observed observed;
    observed.pods.emplace_back();
    follow_spec(yaml("{metadata: {generation: 1}, spec: {}, status: " + status + "}"), observed);
    return observed.status.drops_unknown_fields;
  };
  EXPECT_FALSE(is_marked("{observedGeneration: 0}")) << "its pods were made, and its first status was lost";
  EXPECT_TRUE(is_marked("{observedGeneration: 0, phase: Running}"));
}

}  // namespace
}  // namespace gradkeel::control
