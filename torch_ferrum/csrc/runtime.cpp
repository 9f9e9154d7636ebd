// The library's entry points: instruction sets, threads, launches and replay.
#include "runtime.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ferrum {
namespace {

ParallelFor torch_parallel_for;
GetNumThreads torch_get_num_threads;

thread_local char error_message[256];

// Each thread works through its own share of the tasks, then helps with the others', so a slow core delays nobody.
struct Job {
  static constexpr int MAX_SHARES = 256;
  struct alignas(128) Share {
    Int next, end;
  };

  void (*task)(const void*, Int);
  const void* context;
  int count;
  Share shares[MAX_SHARES];

  static void work(Int first, Int, void* self) {
    Job& job = *static_cast<Job*>(self);
    for (int turn = 0; turn < job.count; ++turn) {
      Share& share = job.shares[(first + turn) % job.count];
      while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
        const Int index = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
        if (index < share.end) job.task(job.context, index);
      }
    }
  }
};

// A plan is the kernel's address, followed by its arguments.
Int call(const Int* plan, void* const* pointers) { return reinterpret_cast<Kernel>(plan[0])({plan + 1, pointers}); }

template <class Body>
Status guarded(Body body) {
  try {
    body();
    return Status::ok;
  } catch (Status status) {
    return status;
  }
}

}  // namespace

void bad_index(const char* op, const char* argument, Int value, Int low, Int high) {
  std::snprintf(error_message, sizeof error_message,
                "ferrum.%s: %s must hold values from %" PRId64 " to %" PRId64 ", got %" PRId64, op, argument, low, high,
                value);
  throw Status::bad_index;
}

void bad_signature() { throw Status::bad_signature; }

int thread_count() {
  std::uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void run_tasks(Int count, void (*task)(const void*, Int), const void* context) {
  Job job;
  job.task = task;
  job.context = context;
  job.count = std::min<Int>({count, thread_count(), Job::MAX_SHARES});
  for (int at = 0; at < job.count; ++at) job.shares[at] = {count * at / job.count, count * (at + 1) / job.count};
  torch_parallel_for(0, job.count, 1, Job::work, &job);
}

void ferrum_use_threads(ParallelFor parallel_for, GetNumThreads get_num_threads) {
  torch_parallel_for = parallel_for;
  torch_get_num_threads = get_num_threads;
}

const char* ferrum_instruction_sets() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return "baseline";
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
                      __builtin_cpu_supports("avx512bf16");
  return avx512 ? "baseline avx2 avx512" : "baseline avx2";
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "baseline neon" : "baseline";
#elif defined(__aarch64__) && defined(__APPLE__)
  return "baseline neon";  // every Apple silicon Mac has the dot product instructions
#else
  return "baseline";
#endif
}

const char* ferrum_compiler() {
#if defined(__clang__)
  return "clang " __clang_version__;
#else
  return "gcc " __VERSION__;
#endif
}

const char* ferrum_error() { return error_message; }

Int ferrum_workspace(const Int* plan) {
  Int bytes = -1;
  guarded([&] { bytes = call(plan, nullptr); });
  return bytes;
}

Status ferrum_launch(const Int* plan, void* const* pointers) {
  return guarded([&] { call(plan, pointers); });
}

Status ferrum_replay(void* const* steps) {
  return guarded([&] {
    for (; steps[0]; steps += 2 + reinterpret_cast<Int>(steps[0])) call(static_cast<const Int*>(steps[1]), steps + 2);
  });
}

}  // namespace ferrum
