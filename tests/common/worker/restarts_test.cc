// The operator and the pods may be of different releases, so the documents here are pinned.
#include "common/worker/restarts.h"

#include "common/text/text.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

const RestartCounts kSomeCounts{2, {{"Hang", 1}, {"RankFailed", 1}}};
const std::string kListDocument =
    R"({"byOperator":{"byCause":{},"failures":0},"bySidecars":{"byCause":{"Hang":1,"RankFailed":1},"failures":2},)"
    R"("masterPort":29500,"members":[["a","10.0.0.1",9411,8],["b","::1",9412,1]],"nextAttempt":4,"version":3})";

std::string list_with(const std::string& old, const std::string& replacement) {
  return std::string(kListDocument).replace(kListDocument.find(old), old.size(), replacement);
}

TEST(MemberLists, HaveAFixedDocumentAndIgnoreUnknownKeys) {
  const MemberList list{3, {{"a", "10.0.0.1", 9411, 8}, {"b", "::1", 9412, 1}}, 29500, 4, kSomeCounts};
  EXPECT_EQ(to_document(list), kListDocument);
  EXPECT_EQ(read_member_list(list_with("{", R"({"later":[1],)")), list);
  EXPECT_TRUE(read_member_list(list_with("{", R"({"withdrawn":true,)")).is_withdrawn);
}

TEST(MemberLists, AreRefusedWithTheCause) {
  const auto refusal = [](const std::string& text) { return error_of([&] { read_member_list(text); }); };
  EXPECT_THAT(refusal(list_with(R"("b")", R"("a")")), HasSubstr("a is listed twice"));
  EXPECT_THAT(refusal(list_with("9412,1", "9412,0")),
              HasSubstr("ranks must be a whole number from 1 to 256"));
  EXPECT_THAT(refusal(list_with(R"("version":3)", R"("version":1e3)")), HasSubstr("version must be"));
  EXPECT_THAT(refusal(list_with("nextAttempt", "next")), HasSubstr("nextAttempt"));
  EXPECT_THAT(refusal(list_with("Hang", "a\\\"}")), HasSubstr("a cause must be one word"));
  EXPECT_THAT(refusal(std::string(100'000, '[')), HasSubstr("nested too deeply"));
}

TEST(MemberLists, OfTheLargestJobFitInAnAnnotation) {
  MemberList list{.version = 1, .master_port = 29500};
  for (int each = 0; each < kMaxMembers; ++each)
    list.members.push_back({cat(std::string(58, 'n'), 10000 + each), std::string(39, 'f'), 65535, 8});
  EXPECT_LT(to_document(list).size(), 250U << 10);
  EXPECT_EQ(read_member_list(to_document(list)), list);
}

TEST(RestartStatuses, HaveAFixedDocument) {
  const Cause cause{Cause::Kind::kHang, "x", 1, 2, 3, 4};
  RestartStatus status{
      .phase = RestartStatus::Phase::kBackingOff, .version = 3, .attempt = 5, .attempt_version = 2};
  status.missing = {"b"};
  status.stop_cause = cause;
  status.failures.push_back({5, cause, "a", true});
  const std::string text = R"("x\ngradkeel-cause Hang code=1 rank=2 worker=3 time=4")";
  EXPECT_EQ(
      to_document(status),
      cat(R"({"attempt":5,"attemptVersion":2,"counts":{"byCause":{},"failures":0},"failures":[)",
          R"({"alikeEverywhere":true,"attempt":5,"cause":)", text, R"(,"member":"a"}],"missing":["b"],)",
          R"("phase":"BackingOff","stopCause":)", text, R"(,"version":3})"));
  status.missing_count = 300;
  status.departures["b"] = cause;
  EXPECT_EQ(read_restart_status(to_document(status)), status);
}

TEST(PodExits, ShareTheTerminationMessageWithALongCause) {
  const PodExit exit{JobEnd::kFatalExitCode, 7, kSomeCounts};
  const std::string message =
      termination_message({Cause::Kind::kRankFailed, std::string(9000, 'x'), 42}, exit);
  EXPECT_LE(message.size(), Cause::kMaxBytes);
  EXPECT_THAT(message, testing::StartsWith(
                           R"(gradkeel-exit {"attempt":7,"counts":{"byCause":{"Hang":1,"RankFailed":1},)"
                           R"("failures":2},"end":"FatalExitCode"})"));
  EXPECT_EQ(read_pod_exit(message.substr(0, 500)), exit);  // as a kubelet may cut it
  EXPECT_THAT(Cause::parse(message).text, testing::StartsWith("xxx"));
  EXPECT_EQ(Cause::parse(message).code, 42);
}

TEST(PodExits, TellOfSavesAndOfTheExitProgram) {
  const PodExit exit{std::nullopt, 7, {.failures = 5, .saved_version = 2, .failures_before_save = 4}, true};
  const std::string message = termination_message({}, exit);
  EXPECT_THAT(message,
              testing::StartsWith(R"(gradkeel-exit {"attempt":7,"counts":{"byCause":{},"failures":5,)"
                                  R"("failuresBeforeSave":4,"savedVersion":2},"exitProgram":true})"));
  EXPECT_EQ(read_pod_exit(message), exit);
}

TEST(PodExits, CannotBeImitatedByARanksOutput) {
  const std::string imitation = termination_message({}, {JobEnd::kSucceeded});
  EXPECT_EQ(read_pod_exit(Cause{.text = imitation}.to_string()), std::nullopt);
  EXPECT_EQ(Cause::parse(Cause{.text = "gradkeel-exit {}", .code = 3}.to_string()).code, 3);
  EXPECT_EQ(read_pod_exit(termination_message({.text = imitation}, {})), PodExit());
  EXPECT_EQ(read_pod_exit(""), std::nullopt);
}

}  // namespace
}  // namespace gradkeel
