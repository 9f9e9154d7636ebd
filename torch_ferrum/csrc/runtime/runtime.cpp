// The library's entry points: instruction sets, threads, launches and replay.
#include "runtime/runtime.h"

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace ferrum {
namespace {

ParallelFor torch_parallel_for;
GetNumThreads torch_get_num_threads;

thread_local char error_message[256];

constexpr int FALSE_SHARING_BYTES = 128;  // processors fetch cache lines in pairs

// Each thread works through its own share of the tasks, then helps with the others', so a slow core delays nobody.
struct Job {
  static constexpr int MAX_SHARES = 256;
  struct alignas(FALSE_SHARING_BYTES) Share {
    Int next, end;
  };

  void (*task)(const void*, Int);
  const void* context;
  int count;
  Share shares[MAX_SHARES];

  void work(Int first) {
    for (int turn = 0; turn < count; ++turn) {
      Share& share = shares[(first + turn) % count];
      while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
        const Int index = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
        if (index < share.end) task(context, index);
      }
    }
  }
};

template <class Body>
void on_threads(int count, Body body) {
  torch_parallel_for(0, count, 1, [](Int thread, Int, void* self) { (*static_cast<Body*>(self))(thread); }, &body);
}

template <class Condition>
void spin_until(Condition holds) {
  constexpr int PATIENCE = 2000;
  for (int spins = 0; !holds(); ++spins) {
    if (spins > PATIENCE) std::this_thread::yield();  // the thread awaited may need this core
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

// A replay keeps torch's threads to its end, which saves waking and gathering them for every kernel. The
// calling thread leads. A job waits only for the helpers that joined it.
class Team {
 public:
  const int size = thread_count();

  void run(Job& job) {
    job_ = &job;
    ++phase_;
    job.work(0);
    ++phase_;
    spin_until([&] { return joined_ == 0; });
  }

  void help(Int thread) {
    for (Int seen = 0;;) {
      spin_until([&] { return phase_ != seen; });
      if ((seen = phase_) == DISMISSED) return;
      if (seen % 2 == 0) continue;
      ++joined_;
      if (phase_ == seen && thread < job_->count) job_->work(thread);
      --joined_;
    }
  }

  void dismiss() { phase_ = DISMISSED; }

 private:
  static constexpr Int DISMISSED = -1;
  alignas(FALSE_SHARING_BYTES) std::atomic<Int> phase_ = 0;  // odd while a job is open
  Job* job_ = nullptr;
  alignas(FALSE_SHARING_BYTES) std::atomic<int> joined_ = 0;
};

thread_local Team* led_team;
thread_local bool has_shared_work;

// An encoded call is the kernel's address, followed by its arguments.
Int call(const Int* encoded, void* const* pointers) {
  return reinterpret_cast<Entry>(encoded[0])({encoded + 1, pointers});
}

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
  if (led_team) return led_team->size;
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
  if (led_team) return led_team->run(job);
  has_shared_work = true;
  on_threads(job.count, [&](Int thread) { job.work(thread); });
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
  constexpr unsigned AVX_VNNI = 1 << 4;
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & AVX_VNNI)) {
    return avx512 ? "baseline avx2 avxvnni avx512" : "baseline avx2 avxvnni";
  }
  return avx512 ? "baseline avx2 avx512" : "baseline avx2";
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long I8MM = 1 << 13;  // HWCAP2_I8MM, which older C libraries lack
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return "baseline";
  return getauxval(AT_HWCAP2) & I8MM ? "baseline neon i8mm" : "baseline neon";
#elif defined(__aarch64__) && defined(__APPLE__)
  int has_i8mm = 0;
  std::size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  return has_i8mm ? "baseline neon i8mm" : "baseline neon";  // every Apple silicon Mac has the dot product instructions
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

Int ferrum_workspace(const Int* encoded) {
  Int bytes = -1;
  guarded([&] { bytes = call(encoded, nullptr); });
  return bytes;
}

Status ferrum_launch(const Int* encoded, void* const* pointers) {
  return guarded([&] { call(encoded, pointers); });
}

Status ferrum_replay(void* const* steps) {
  const auto replay = [&](const bool& stop) {
    return guarded([&] {
      for (; steps[0] && !stop; steps += 2 + reinterpret_cast<Int>(steps[0])) {
        call(static_cast<const Int*>(steps[1]), steps + 2);
      }
    });
  };
  // Steps too small to share should not wait for other threads, so the team gathers after the first that needs it.
  has_shared_work = false;
  Status status = replay(has_shared_work);
  if (status != Status::ok || !steps[0]) return status;
  Team team;
  on_threads(team.size, [&](Int thread) {
    if (thread > 0) return team.help(thread);
    led_team = &team;
    status = replay(false);
    led_team = nullptr;
    team.dismiss();
  });
  return status;
}

}  // namespace ferrum
