#include "common/worker/progress.h"

#include <gmock/gmock.h>

#include <limits>

#include "common/worker/restarts.h"

namespace gradkeel {
namespace {

TEST(Progress, TheTimeLeftNeedsATotalAndAPace) {
  EXPECT_EQ((Progress{400, 1000, "", 0.25}).seconds_left(), 150);
  EXPECT_EQ((Progress{400, 0, "", 0.25}).seconds_left(), std::nullopt);
  EXPECT_EQ((Progress{400, 1000}).seconds_left(), std::nullopt);
  EXPECT_EQ((Progress{1001, 1000, "", 0.25}).seconds_left(), 0);
  EXPECT_EQ((Progress{0, INT64_MAX, "", 1e12}).seconds_left(), 1'000'000'000'000);
}

TEST(Progress, OnlyTheLastStepIsAHundredPercent) {
  EXPECT_EQ(describe_done({29, 100}), "29%");
  EXPECT_EQ(describe_done({INT64_MAX - 1, INT64_MAX}), "99%");
  EXPECT_EQ(describe_done({12, 10}), "100%");
  EXPECT_EQ(describe_done({12}), "step 12");
}

TEST(Progress, TimesAndLossesAreShort) {
  for (const auto& [seconds, text] :
       {std::pair{0, "0s"}, {59, "59s"}, {60, "1m"}, {200, "3m20s"}, {8159, "2h15m"}, {273600, "3d4h"}})
    EXPECT_EQ(describe_time_left(seconds), text);
  using Limits = std::numeric_limits<double>;
  for (const auto& [loss, text] : {std::pair{0.1234567, "0.123457"},
                                   {-2.0, "-2"},
                                   {1e-7, "1e-07"},
                                   {-Limits::quiet_NaN(), "NaN"},
                                   {Limits::infinity(), "Inf"},
                                   {-Limits::infinity(), "-Inf"}}) {
    EXPECT_EQ(describe_loss(loss), text);
    const Progress progress{7, 9, text, 0.5};
    EXPECT_EQ(read_progress(to_document(progress)), progress);
  }
}

TEST(Progress, WhatAPodAnswersIsNotTrusted) {
  for (const char* text :
       {"", "null", "[]", "{}", "3", R"({"step": -1})", R"({"step": 1.5})",
        R"({"step": 18446744073709551615})", R"({"step": 1, "total": "2"})", R"({"step": 1, "loss": []})",
        R"({"step": 1, "secondsPerStep": -1})", R"({"step": 1, "secondsPerStep": 1e300})"})
    EXPECT_EQ(read_progress(text), std::nullopt) << text;
  EXPECT_EQ(read_progress(R"({"step": 1, "loss": "\u001b[2J", "later": 1})"), Progress{1});
}

TEST(Progress, TheLastFitsInATerminationMessageAndChangesNothingElseInIt) {
  const Progress last{1000, 1000, "0.5", 2};
  const PodExit exit{.end = JobEnd::kSucceeded, .attempt = 3};
  for (const Cause& cause : {Cause(), Cause{Cause::Kind::kHang, std::string(9999, 'x'), 1, 2, 0, 77}}) {
    const std::string message = termination_message(cause, exit, final_progress_suffix(last));
    EXPECT_LE(message.size(), Cause::kMaxBytes);
    EXPECT_EQ(read_final_progress(message), last);
    EXPECT_EQ(read_pod_exit(message), exit);
    const Cause read = Cause::parse(message);
    EXPECT_EQ(std::tuple(read.kind, read.time_ms, read.text.empty()),
              std::tuple(cause.kind, cause.time_ms, cause.text.empty()));
  }
  EXPECT_EQ(read_final_progress(termination_message({.text = final_progress_suffix(last)}, exit)),
            std::nullopt)
      << "a rank's output cannot pass for it";
}

}  // namespace
}  // namespace gradkeel
