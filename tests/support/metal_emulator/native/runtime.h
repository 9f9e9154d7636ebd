// What a compiled shader may ask of the scheduler. It includes nothing, so that shaders see no C++ library.
#pragma once

namespace emulator {

constexpr unsigned kLanes = 32;

// The attributes that a kernel's parameter may carry in place of a buffer index.
enum class Input {
  thread_position_in_grid,
  thread_position_in_threadgroup,
  threadgroup_position_in_grid,
  threads_per_grid,
  threads_per_threadgroup,
  threadgroups_per_grid,
  thread_index_in_threadgroup,
  thread_index_in_simdgroup,
  simdgroup_index_in_threadgroup,
  simdgroups_per_threadgroup,
  threads_per_simdgroup,
};

// Where a simdgroup's lanes trade values. One is enough: a simdgroup runs alone until its next threadgroup barrier.
struct Exchange {
  union Values {
    unsigned char by_lane[kLanes][16];
    float matrices[3][8][8];
  };
  alignas(64) Values given, results;
  unsigned active;  // a bit for each lane that took part
};

extern Exchange exchange;
extern unsigned lane;  // of the running thread

unsigned input(Input which, int axis);
unsigned long buffer_address(int index);
unsigned long threadgroup_address(int variable, unsigned long bytes);

// Waits for the other lanes. Then `combine` runs once, to turn what they gave into results.
void meet_simdgroup(void (*combine)(), int line);
void meet_threadgroup(int line);
void publish();
void multiply_matrices();

[[noreturn]] void fail(const char* format, ...);

}  // namespace emulator
