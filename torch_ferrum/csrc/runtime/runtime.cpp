// The library's entry points: instruction sets, threads, launches and replay.
#include "runtime/runtime.h"

#include <cinttypes>
#include <cstdio>
#include <system_error>

#include "runtime/team.h"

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

thread_local Team* led_team;
thread_local int led_threads;
thread_local bool has_shared_work;
thread_local Contention contention;

template <class Body>
void on_torch_threads(int count, Body body) {
  torch_parallel_for(0, count, 1, [](Int thread, Int, void* self) { (*static_cast<Body*>(self))(thread); }, &body);
}

// Threads of our own, which nobody has to gather or dismiss. They serve only under contention, since they would fight
// for cores with torch's, which spin for milliseconds after each of its ops.
struct Reserve {
  Team team;
  std::atomic<bool> is_taken = false;
  int size = 1;

  // Each is started by one of torch's threads, and so inherits the cores that this may use.
  void grow(int count) {
    if (count <= size) return;
    on_torch_threads(count, [&](Int thread) {
      try {
        if (thread >= size) std::thread([this, thread] { team.help(thread); }).detach();
      } catch (const std::system_error&) {  // a team works without any of its helpers
      }
    });
    size = count;
  }
};

Reserve& reserve = *new Reserve;  // never destroyed, as its threads never end

// Calls `body` on this thread, while `team` takes the jobs that it opens.
template <class Body>
void lead(Team& team, int threads, const Body& body) {
  led_threads = threads, led_team = &team;
  body();
  led_team = nullptr;
}

// Returns false, without calling `body`, if torch's threads should do the work.
template <class Body>
bool lead_reserve(const Body& body) {
  if (!contention.is_high() || reserve.is_taken.exchange(true)) return false;
  reserve.grow(thread_count());
  lead(reserve.team, thread_count(), body);
  reserve.is_taken = false;
  return true;
}

// Notes the time in which no thread worked. `body(thread)` returns whether it was at work to its end.
template <class Body>
void on_watched_threads(int count, const Body& body) {
  const auto start = Clock::now();
  Clock::time_point gathered, led;
  std::atomic<Clock::time_point> helped{start};
  on_torch_threads(count, [&](Int thread) {
    const auto begin = Clock::now();
    const bool has_worked = body(thread);
    const auto end = Clock::now();
    if (thread == 0) gathered = begin, led = end;
    if (has_worked && end - begin > Contention::WAKING) helped = end;  // seldom, as sharing a cache line is slow
  });
  const auto end = Clock::now();
  contention.note(end, (gathered - start) + (end - std::max(led, helped.load())));
}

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
  if (led_team) return led_threads;
  std::uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void run_tasks(Int count, void (*task)(const void*, Int), const void* context) {
  Job job;
  job.task = task;
  job.context = context;
  job.count = std::min<Int>({count, thread_count(), MAX_THREADS});
  for (int at = 0; at < job.count; ++at) job.shares[at] = {count * at / job.count, count * (at + 1) / job.count};
  if (job.count == 1) return job.work(0);
  if (led_team) return led_team->run(job);
  has_shared_work = true;
  if (lead_reserve([&] { led_team->run(job); })) return;
  on_watched_threads(job.count, [&](Int thread) { return job.work(thread), true; });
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
  // Keeping a team to the end saves gathering one for every kernel. Steps too small to share should not wait for it, so
  // it gathers after the first that needs it.
  has_shared_work = false;
  Status status = replay(has_shared_work);
  if (status != Status::ok || !steps[0]) return status;
  const auto finish = [&] { status = replay(false); };
  if (lead_reserve(finish)) return status;
  Team team;
  const int threads = thread_count();
  on_watched_threads(threads, [&](Int thread) {
    if (thread > 0) return team.help(thread), false;
    lead(team, threads, finish);
    team.dismiss();
    return true;
  });
  return status;
}

}  // namespace ferrum
