// A snapshot of a machine's GPUs: their state, who uses them, and which of them this process may use.
//
// `gradkeel run` and `gradkeel gpus` read one, and choose() in choice.h decides from it. It is a plain value,
// which any thread may use. The limit that Slurm or CUDA_VISIBLE_DEVICES sets on the usable GPUs is called
// the boundary, as in docs/gpus.md.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/gpu/device.h"
#include "common/os/process.h"

namespace gradkeel::gpu {

class Nvml;

// A `gradkeel run` that has claimed a GPU, though its ranks may not be using it yet.
struct Run {
  int pid = 0;  // 0: not known
  std::string user;
  bool is_waiting = false;  // it has no claim yet, but is next in turn
};

struct Card {
  Device device;
  Memory memory;
  std::vector<Process> processes;
  std::vector<Run> runs;
  std::vector<Path> paths;  // to each card of the inventory
  bool allowed = true;      // it is within the boundary
};

// A machine's GPUs at one moment, in nvidia-smi's order.
struct Inventory {
  std::vector<Device> devices() const;

  std::vector<Card> cards;
  std::string boundary;  // what confines this process, such as "CUDA_VISIBLE_DEVICES=0,1"; or empty
};

// Reads what the driver knows. The caller fills in the runs, and applies the boundary.
Inventory read_inventory(const Nvml& nvml);

// Clears `allowed` on the cards that are outside the environment's Slurm allocation or CUDA_VISIBLE_DEVICES.
// Only CUDA knows what that variable's numbers mean, so `seen_by_cuda` is called for the UUIDs that it
// selects. Throws InvalidInput.
void apply_boundary(Inventory& inventory, const Environment& environment,
                    const std::function<std::vector<std::string>()>& seen_by_cuda);

// "is in use by process 7", and so on. Empty if nobody uses it.
std::string why_busy(const Card& card);

// Why the card would not be chosen automatically: it is broken, outside the boundary or busy. Empty if idle.
std::string why_not_idle(const Inventory& inventory, const Card& card);

}  // namespace gradkeel::gpu
