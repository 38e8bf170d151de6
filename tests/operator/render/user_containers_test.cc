#include "operator/api/warnings.h"
#include "support/errors.h"
#include "support/jobs.h"

namespace gradkeel::render {
namespace {

using testing::ElementsAre;

constexpr const char* kWithOthers = R"y(template: {spec: {
    initContainers: [{name: fetch, env: [{name: MASTER_PORT, value: mine}]}],
    containers: [{name: main, command: [x], args: ['$(WORLD_SIZE)', '$(RANK)']}, {name: up, args: ['$(RANK)']}]}}
)y";

std::vector<std::string> variables_in(const Json& container) {
  std::vector<std::string> variables;
  for (const Json& each : at(container, {"env"}))
    variables.push_back(text_at(each, {"name"}) + '=' + text_at(each, {"value"}));
  return variables;
}

TEST(UserContainers, GetThePodsVariablesBeforeTheirOwn) {
  const ResolvedJob resolved = resolved_job(kWithOthers);
  const Json spec = pod(resolved, 1, Json::object())["spec"];
  EXPECT_THAT(variables_in(spec["initContainers"][0]),
              ElementsAre("GRADKEEL_ATTEMPT=0", "GROUP_RANK=1", "LOCAL_WORLD_SIZE=2",
                          "MASTER_ADDR=" + resolved.master_host(), "WORLD_SIZE=3", "MASTER_PORT=mine",
                          "NVIDIA_VISIBLE_DEVICES=void"));
  EXPECT_THAT(variables_in(spec["containers"][1]), testing::Contains("MASTER_PORT=29500"));
  EXPECT_EQ(spec["containers"][0]["args"][0], "3") << "which an older launcher need not expand";
}

TEST(UserContainers, InPlaceGetThePresentFirstPodAndNoAttempt) {
  ResolvedJob resolved = resolved_job(std::string(kWithOthers) + "restartStrategy: InPlace");
  resolved.pod_ids = {{4, 0}, {5, 1}};
  const Json spec = pod(resolved, 1, Json::object())["spec"];
  EXPECT_THAT(variables_in(spec["containers"][1]),
              ElementsAre("GROUP_RANK=1", "LOCAL_WORLD_SIZE=2", "MASTER_ADDR=" + resolved.names.host(4, "0"),
                          "MASTER_PORT=29500", "WORLD_SIZE=3", "NVIDIA_VISIBLE_DEVICES=void"));
  EXPECT_THAT(text_at(spec["containers"][0]["args"][0], {}), testing::StartsWith("$(WORLD_SIZE:"));
}

TEST(UserContainers, OfAJobThatAnEarlierReleaseBeganKeepTheirVariables) {
  ResolvedJob resolved = resolved_job(kWithOthers);
  resolved.refuses_unknown_fields = false;
  const Json spec = pod(resolved, 1, Json::object())["spec"];
  EXPECT_THAT(variables_in(spec["initContainers"][0]),
              ElementsAre("MASTER_PORT=mine", "NVIDIA_VISIBLE_DEVICES=void"));
  EXPECT_THAT(variables_in(spec["containers"][1]), ElementsAre("NVIDIA_VISIBLE_DEVICES=void"));
}

TEST(UserContainers, AReferenceThatMayNotExpandGetsAWarning) {
  const api::TrainingJob job = resolved_job(kWithOthers).job;
  EXPECT_THAT(api::find_warnings(job), ElementsAre(HasSubstr("containers[1]: $(RANK) is not expanded")));
  EXPECT_THAT(api::find_warnings(resolved_job(std::string(kWithOthers) + "launch: perPod").job),
              ElementsAre(HasSubstr("containers[0]: $(RANK) is not expanded"), HasSubstr("containers[1]")));
  EXPECT_THAT(api::sidecar_image_warnings(job, true),
              ElementsAre(HasSubstr("$(RANK) needs a sidecar image")));
  EXPECT_THAT(api::sidecar_image_warnings(job, false), testing::IsEmpty());
}

}  // namespace
}  // namespace gradkeel::render
