#include "common/job/local_rank.h"

#include "common/error/error.h"
#include "common/text/text.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

TEST(LocalRank, GoesAheadOfTheScriptsOwnArguments) {
  for (const std::string_view expected :
       {"python train.py @ a", "/env/bin/python3.12 -u -W error -Xdev train @ a.py",
        "python -um pkg.train @ -m", "python -mtrain @ a", "python -c code @ a", "./train.py @ python",
        "uv run train.py @ a", "env A=a.py python train @ a", "bash -eo pipefail run.sh @ -c",
        "program --lr 1 @", "python -m @"}) {
    std::vector<std::string> words = split(expected, ' ');
    std::vector<std::string> command = words;
    std::erase(command, "@");
    *std::ranges::find(words, "@") = "--local-rank=3";
    EXPECT_EQ(with_local_rank(command, "3"), words) << expected;
  }
}

TEST(LocalRank, IsRefusedForAShellsLine) {
  EXPECT_THROW(with_local_rank({"/bin/bash", "-ec", "python train.py"}, "0"), InvalidInput);
}

}  // namespace
}  // namespace gradkeel
