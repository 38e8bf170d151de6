// Averages a vector over all ranks.
#include <gradkeel.h>

#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

namespace {

template <typename Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

void check(gradkeel_status status) {
  if (status != GRADKEEL_OK) throw std::runtime_error(gradkeel_last_error());
}

Owned<gradkeel_client> connect() {
  gradkeel_client* client = nullptr;
  check(gradkeel_connect(nullptr, -1, &client));
  return {client, gradkeel_disconnect};
}

Owned<gradkeel_group> world_of(gradkeel_client* client) {
  gradkeel_group* group = nullptr;
  check(gradkeel_group_create(client, "world", nullptr, 0, 60'000, &group));
  return {group, gradkeel_group_release};
}

void average(gradkeel_group* group, std::vector<double>& values) {
  gradkeel_buffer buffer{};
  buffer.data = values.data();
  buffer.bytes = values.size() * sizeof(double);
  gradkeel_call call{};
  call.size = sizeof call;
  call.op = GRADKEEL_ALLREDUCE;
  call.type = GRADKEEL_FLOAT64;
  call.reduction = GRADKEEL_AVERAGE;
  call.input_count = call.output_count = 1;
  call.inputs = call.outputs = &buffer;
  gradkeel_work* started = nullptr;
  check(gradkeel_submit(group, &call, &started));
  const Owned<gradkeel_work> work(started, gradkeel_work_release);
  check(gradkeel_wait(work.get(), GRADKEEL_FOREVER));
}

}  // namespace

int main() try {
  const auto client = connect();
  const double rank = gradkeel_rank(client.get());
  std::vector<double> values{rank, 10 * rank};
  average(world_of(client.get()).get(), values);
  std::cout << "mean " << values[0] << ' ' << values[1] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
