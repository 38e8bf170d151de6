// Which data path each of a pod's ranks is given.

#include "sidecar/backend/collective.h"
#include "sidecar/backend/cpu/cpu_backend.h"
#include "support/errors.h"

namespace gradkeel {
namespace {

using testing::ElementsAre;

constexpr Signature kSum{.bytes = 4, .op = Op::kAllReduce, .type = DType::kInt32};

// For a pod's two ranks, of which the first `shared` have their data in shared buffers.
std::vector<DataPath> data_paths(const Signature& signature, int shared) {
  GroupCall call{std::make_shared<Group>(std::vector{0, 1, 2}, RankMap::parse("2,1"), 0)};
  for (const int rank : {0, 1}) {
    call.local.push_back({.rank = rank,
                          .position = rank,
                          .call = {.signature = signature},
                          .shared_data = rank < shared ? std::make_shared<std::byte>() : nullptr});
  }
  return {choose_data_path(call, call.local[0]), choose_data_path(call, call.local[1])};
}

TEST(DataPathChoice, ARanksDataGoesThroughTheSlotsUnlessItIsShared) {
  EXPECT_THAT(data_paths(kSum, 0), ElementsAre(DataPath::kSlotCopy, DataPath::kSlotCopy));
  EXPECT_THAT(data_paths(kSum, 1), ElementsAre(DataPath::kInPlace, DataPath::kSlotCopy));
}

TEST(DataPathChoice, DataOnTheGpuStaysThere) {
  Signature on_gpu = kSum;
  on_gpu.on_gpu = 1;
  EXPECT_THAT(data_paths(on_gpu, 0), ElementsAre(DataPath::kGpu, DataPath::kGpu));
}

TEST(DataPathChoice, APathThatNoBackendServesIsAnError) {
  Signature on_gpu = kSum;
  on_gpu.on_gpu = 1;
  const GroupCall call{.group = std::make_shared<Group>(std::vector{0}, RankMap::parse("1"), 0),
                       .local = {{.call = {.signature = on_gpu}}}};
  cpu::CpuBackend host;
  const Failure failure;
  EXPECT_THAT(error_of([&] { const Collective collective(call, on_gpu.bytes, {host}, {}, failure, {}); }),
              testing::HasSubstr("no backend of this worker serves rank 0"));
}

}  // namespace
}  // namespace gradkeel
