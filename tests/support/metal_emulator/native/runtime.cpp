// Runs a grid one threadgroup at a time, with a fiber for each thread, and checks every access to memory.
//
// A thread runs until it must wait, and a simdgroup until its next threadgroup barrier. That is as far apart as threads
// can drift, so a missing barrier shows in one of the two orders.
#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <xmmintrin.h>

#include "fiber.h"

namespace emulator {

Exchange exchange;
unsigned lane;

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned long kStackBytes = (64 << 10) + 320;  // the odd size spreads the stacks over the cache's sets
constexpr unsigned long kThreadgroupBytes = 32 << 10;
constexpr unsigned long kVariables = 64;
constexpr unsigned long kVariableSpacing = 8 * kThreadgroupBytes;  // an overrun lands in the gap
constexpr unsigned kFlushSubnormals = 0x8040;                      // as Apple's GPUs do for float

enum class State { running, at_simdgroup, at_barrier, done };

struct Thread {
  Fiber fiber;
  State state;
  int line;
  void (*combine)();
};

struct Buffer {
  unsigned long address, bytes;
};

struct Dispatch {
  void (*kernel)();
  const Buffer* buffers;
  unsigned buffer_count, backwards;
  unsigned threads[3], group_size[3];
} job;

struct Group {
  unsigned position[3], size[3], threads;
  unsigned long variable_bytes[kVariables], total_bytes;
} group;

Thread threads[kMaxThreads];
unsigned current;
Fiber caller, scheduler;
char failure[256];
alignas(64) char stacks[kMaxThreads + 1][kStackBytes];
alignas(64) char variables[kVariables][kVariableSpacing];

unsigned divide_up(unsigned count, unsigned each) { return count / each + (count % each != 0); }
unsigned smaller(unsigned a, unsigned b) { return a < b ? a : b; }
unsigned groups_along(int axis) { return divide_up(job.threads[axis], job.group_size[axis]); }
unsigned long in_order(unsigned long turn, unsigned long count) { return job.backwards ? count - 1 - turn : turn; }

[[gnu::always_inline]] inline void pause(State state, int line, void (*combine)() = nullptr) {
  Thread& self = threads[current];
  self.state = state, self.line = line, self.combine = combine;
  switch_fiber(&self.fiber, &scheduler);
}

void run_thread() {
  job.kernel();
  pause(State::done, 0);
}

void run_simdgroup(unsigned first) {
  const unsigned width = smaller(kLanes, group.threads - first);
  while (true) {
    const Thread* waiting = nullptr;
    unsigned active = 0;
    for (unsigned turn = 0; turn < width; ++turn) {
      lane = in_order(turn, width), current = first + lane;
      Thread& thread = threads[current];
      if (thread.state == State::running) switch_fiber(&scheduler, &thread.fiber);
      if (thread.state != State::at_simdgroup) continue;
      if (waiting && (waiting->line != thread.line || waiting->combine != thread.combine))
        fail("lanes wait at different simdgroup functions, on lines %d and %d", waiting->line, thread.line);
      waiting = &thread, thread.state = State::running, active |= 1u << lane;
    }
    if (!waiting) return;
    exchange.active = active;
    waiting->combine();
  }
}

// Returns whether the threads stood at a barrier, and not at the kernel's end.
bool open_barrier() {
  const Thread first = threads[0];
  for (current = 0; current < group.threads; ++current) {
    Thread& thread = threads[current];
    if (thread.line != first.line)
      fail("not all threads reach the threadgroup_barrier on line %d", first.line ? first.line : thread.line);
    thread.state = State::running;
  }
  return first.state == State::at_barrier;
}

void run_group(unsigned long index) {
  group = {.threads = 1};
  for (int axis = 0; axis < 3; index /= groups_along(axis++)) {
    group.position[axis] = index % groups_along(axis);
    group.size[axis] = smaller(job.group_size[axis], job.threads[axis] - group.position[axis] * job.group_size[axis]);
    group.threads *= group.size[axis];
  }
  for (unsigned at = 0; at < group.threads; ++at) threads[at] = {Fiber::starting(run_thread, stacks[at] + kStackBytes)};
  const unsigned simdgroups = divide_up(group.threads, kLanes);
  do {
    for (unsigned turn = 0; turn < simdgroups; ++turn) run_simdgroup(in_order(turn, simdgroups) * kLanes);
  } while (open_barrier());
}

void run_grid() {
  const unsigned long groups = 1ul * groups_along(0) * groups_along(1) * groups_along(2);
  for (unsigned long turn = 0; turn < groups; ++turn) run_group(in_order(turn, groups));
  switch_fiber(&scheduler, &caller);
}

unsigned position_in_group(int axis) {
  unsigned index = current;
  for (int inner = 0; inner < axis; ++inner) index /= group.size[inner];
  return index % group.size[axis];
}

void check_alignment(unsigned long address, unsigned long alignment) {
  if (address & (alignment - 1)) fail("misaligned access: the type needs a multiple of %lu bytes", alignment);
}

}  // namespace

unsigned input(Input which, int axis) {
  switch (which) {
    case Input::thread_position_in_grid: return group.position[axis] * job.group_size[axis] + position_in_group(axis);
    case Input::thread_position_in_threadgroup: return position_in_group(axis);
    case Input::threadgroup_position_in_grid: return group.position[axis];
    case Input::threads_per_grid: return job.threads[axis];
    case Input::threads_per_threadgroup: return group.size[axis];
    case Input::threadgroups_per_grid: return groups_along(axis);
    case Input::thread_index_in_threadgroup: return current;
    case Input::thread_index_in_simdgroup: return lane;
    case Input::simdgroup_index_in_threadgroup: return current / kLanes;
    case Input::simdgroups_per_threadgroup: return divide_up(group.threads, kLanes);
    case Input::threads_per_simdgroup: return kLanes;
  }
}

unsigned long buffer_address(int index) { return job.buffers[index].address; }

unsigned long threadgroup_address(int variable, unsigned long bytes) {
  if (variable >= int(kVariables)) fail("the emulator holds %lu threadgroup variables at most", kVariables);
  if (!group.variable_bytes[variable]) {
    group.variable_bytes[variable] = bytes;
    group.total_bytes += (bytes + 15) / 16 * 16;
    if (group.total_bytes > kThreadgroupBytes) fail("threadgroup memory exceeds %lu bytes", kThreadgroupBytes);
    memset(variables[variable], 0xff, bytes);  // NaN in every float type
  }
  return reinterpret_cast<unsigned long>(variables[variable]);
}

void meet_simdgroup(void (*combine)(), int line) { pause(State::at_simdgroup, line, combine); }
void meet_threadgroup(int line) { pause(State::at_barrier, line); }
void publish() { memcpy(exchange.results.by_lane, exchange.given.by_lane, sizeof exchange.given.by_lane); }

void multiply_matrices() {
  if (~exchange.active) fail("a simdgroup_matrix function needs all 32 lanes");
  using Row = float __attribute__((ext_vector_type(8), may_alias));
  const auto& [a, b, c] = exchange.given.matrices;
  for (int row = 0; row < 8; ++row) {
    Row sum = *reinterpret_cast<const Row*>(c[row]);
    for (int k = 0; k < 8; ++k) sum += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
    *reinterpret_cast<Row*>(exchange.results.matrices[0][row]) = sum;
  }
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int length = vsnprintf(failure, sizeof failure, format, values);
  va_end(values);
  snprintf(failure + length, sizeof failure - length, " (thread %u of threadgroup %u, %u, %u)", current,
           group.position[0], group.position[1], group.position[2]);
  Fiber abandoned;
  switch_fiber(&abandoned, &caller);
  __builtin_unreachable();
}

extern "C" {

void check_device_access(unsigned long address, unsigned long bytes, unsigned long alignment) {
  check_alignment(address, alignment);
  for (const Buffer* buffer = job.buffers; buffer < job.buffers + job.buffer_count; ++buffer)
    if (address >= buffer->address && address + bytes <= buffer->address + buffer->bytes) return;
  fail("access outside every bound tensor");
}

void check_threadgroup_access(unsigned long address, unsigned long bytes, unsigned long alignment) {
  check_alignment(address, alignment);
  const unsigned long offset = address - reinterpret_cast<unsigned long>(variables);
  const unsigned long variable = offset / kVariableSpacing;
  if (variable >= kVariables || offset % kVariableSpacing + bytes > group.variable_bytes[variable])
    fail("access outside every threadgroup variable");
}

void undefined_behavior() { fail("index outside an array, signed overflow, or integer division by zero"); }

// GCC 12's library lacks this conversion to bfloat. The result travels in the low bits of a float's register.
float __truncsfbf2(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return __builtin_bit_cast(float, value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Returns what went wrong, or an empty text.
const char* dispatch(const Dispatch* wanted) {
  job = *wanted, failure[0] = 0;
  scheduler = Fiber::starting(run_grid, stacks[kMaxThreads] + kStackBytes);
  const unsigned float_mode = _mm_getcsr();
  _mm_setcsr(float_mode | kFlushSubnormals);
  switch_fiber(&caller, &scheduler);
  _mm_setcsr(float_mode);
  return failure;
}
}

}  // namespace emulator
