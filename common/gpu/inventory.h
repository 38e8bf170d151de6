#pragma once

#include <string>
#include <vector>

#include "common/gpu/device.h"

namespace gradkeel::gpu {

class Nvml;

// A `gradkeel run` that has a GPU, though its ranks may not have touched it yet.
struct Run {
  int pid = 0;  // 0: not known
  std::string user;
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

// All that the driver knows: the runs and the boundary are left to the caller.
Inventory read_inventory(const Nvml& nvml);

// "is in use by process 7", and so on. Empty if nobody uses it.
std::string why_busy(const Card& card);

// Why it would not be picked for a count: it is broken, outside the boundary or busy. Empty if it is idle.
std::string why_not_idle(const Inventory& inventory, const Card& card);

}  // namespace gradkeel::gpu
