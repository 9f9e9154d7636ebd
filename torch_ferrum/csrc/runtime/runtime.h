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
using Entry = Int (*)(Call);

// Becomes an IndexError in Python. Only the thread that entered a kernel may call it.
[[noreturn]] void bad_index(const char* op, const char* argument, Int value, Int low, Int high);

static inline void check_index(const char* op, const char* argument, Int value, Int low, Int high) {
  if (value < low || value > high) bad_index(op, argument, value, low, high);
}

// A planner and its kernel disagree about the arguments.
[[noreturn]] void bad_signature();

int thread_count();

// Runs `task(context, 0 .. count - 1)` on as many threads as torch has. A thread mostly gets consecutive tasks.
void run_tasks(Int count, void (*task)(const void* context, Int index), const void* context);

// The rest is what Python calls.

enum class Status { ok, bad_index, bad_signature };

// From torch/csrc/stable/c/shim.h. They arrive as pointers, so the library links against no torch.
using ParallelFor = std::int32_t (*)(Int begin, Int end, Int grain, void (*)(Int, Int, void*), void* context);
using GetNumThreads = std::int32_t (*)(std::uint32_t*);
FERRUM_EXPORT void ferrum_use_threads(ParallelFor parallel_for, GetNumThreads get_num_threads);

// The instruction sets that this processor runs, from the plainest to the best.
FERRUM_EXPORT const char* ferrum_instruction_sets();

FERRUM_EXPORT const char* ferrum_compiler();

// Why the calling thread's last launch or replay failed.
FERRUM_EXPORT const char* ferrum_error();

// The bytes of workspace that an encoded call takes, or -1 if it does not fit its kernel.
FERRUM_EXPORT Int ferrum_workspace(const Int* encoded);

FERRUM_EXPORT Status ferrum_launch(const Int* encoded, void* const* pointers);

// Each step is the number of its pointers, its encoded call, and the pointers. A 0 in place of a step ends the list.
FERRUM_EXPORT Status ferrum_replay(void* const* steps);

}  // namespace ferrum
