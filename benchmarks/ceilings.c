// Loops that do nothing but read or multiply. Compiled for the machine at hand by ceilings.py.
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { WIDTH = 64, CHAINS = 16 };
#elif defined(__AVX__)
enum { WIDTH = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { WIDTH = 16, CHAINS = 24 };
#else
enum { WIDTH = 16, CHAINS = 12 };
#endif

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef uint32_t Words __attribute__((vector_size(WIDTH)));

// Volatile, so that the compiler can neither predict the operands nor drop the results.
static volatile Floats operand, float_sink;
static volatile Words word_sink;

// Each thread reads its share as `streams` interleaved runs, prefetching `ahead` bytes on. Returns the bytes read.
double read_bytes(const char* data, size_t size, int streams, int ahead, int threads) {
  size_t run = size / threads / streams / 64 * 64;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; thread++) {
    const char* share = data + (size_t)thread * streams * run;
    Words total = {0};
    for (size_t at = 0; at < run; at += 64)
      for (int stream = 0; stream < streams; stream++) {
        const char* line = share + stream * run + at;
        if (ahead) __builtin_prefetch(line + ahead);
        for (int part = 0; part < 64; part += WIDTH) total += *(const Words*)(line + part);
      }
    word_sink = total;
  }
  return (double)run * streams * threads;
}

// Advances CHAINS independent sums `steps` times on each thread. Returns the operations done.
#define PEAK(name, next, operations_per_lane)                                                         \
  double name(long steps, int threads) {                                                              \
    _Pragma("omp parallel num_threads(threads)") {                                                    \
      Floats x = operand, sums[CHAINS];                                                               \
      _Pragma("GCC unroll 24") for (int chain = 0; chain < CHAINS; chain++) sums[chain] = operand;    \
      for (long step = 0; step < steps; step++) {                                                     \
        _Pragma("GCC unroll 24") for (int chain = 0; chain < CHAINS; chain++) {                       \
          Floats sum = sums[chain];                                                                   \
          sums[chain] = next;                                                                         \
        }                                                                                             \
      }                                                                                               \
      _Pragma("GCC unroll 24") for (int chain = 0; chain < CHAINS; chain++) float_sink = sums[chain]; \
    }                                                                                                 \
    return (double)steps * threads * CHAINS * (WIDTH / 4) * operations_per_lane;                      \
  }

PEAK(multiply_float32, sum + sum * x, 2)

#if defined(__AVX512BF16__)
PEAK(multiply_bfloat16, _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x), 4)
#endif

#if defined(__AVX2__)
// AVX2's integer products come in pairs, which another instruction has to add up. Returns the multiply-adds done.
#define INTEGER_PEAK(name, multiply, add, products)                                \
  double name(long steps, int threads) {                                           \
    _Pragma("omp parallel num_threads(threads)") {                                 \
      __m256i x = _mm256_set1_epi8(1), sums[12] = {0};                             \
      for (long step = 0; step < steps; step++) {                                  \
        _Pragma("GCC unroll 12") for (int chain = 0; chain < 12; chain++) {        \
          __m256i pairs;                                                           \
          __asm__ volatile(multiply " %2, %2, %1; " add " %1, %0, %0"              \
                           : "+x"(sums[chain]), "=&x"(pairs)                       \
                           : "x"(x));                                              \
        }                                                                          \
      }                                                                            \
    }                                                                              \
    return (double)steps * threads * 12 * products;                                \
  }

INTEGER_PEAK(multiply_int8, "vpmaddubsw", "vpaddw", 32)
INTEGER_PEAK(multiply_int16, "vpmaddwd", "vpaddd", 16)
#endif
