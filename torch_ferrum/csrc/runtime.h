// What kernels need from outside, and the form in which they are called. Compiled once, for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#define FERRUM_EXPORT extern "C" __attribute__((visibility("default")))

namespace ferrum {

using Int = std::int64_t;

// One call of a kernel. `words` holds its arguments as native.py encodes them.
struct Call {
  const Int* words;
  void* const* pointers;  // one per tensor, then the workspace; null to only measure the workspace
};

// Returns the bytes of workspace that the call takes.
using Kernel = Int (*)(Call);

// Becomes an IndexError in Python. Only the thread that entered a kernel may call it.
[[noreturn]] void bad_index(const char* op, const char* argument, Int value, Int low, Int high);

inline void check_index(const char* op, const char* argument, Int value, Int low, Int high) {
  if (value < low || value > high) bad_index(op, argument, value, low, high);
}

// A planner and its kernel disagree about the arguments.
[[noreturn]] void bad_signature();

int thread_count();

// Runs `task(context, 0 .. count - 1)` on torch's threads. A thread mostly gets consecutive tasks.
void run_tasks(Int count, void (*task)(const void* context, Int index), const void* context);

}  // namespace ferrum
