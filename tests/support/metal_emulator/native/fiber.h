// A stack and a place to resume. `swapcontext` would make a system call on every switch.
#pragma once

namespace emulator {

struct Fiber {
  void* stack;
  void* frame;
  void (*resume)();

  // `entry` must never return.
  static Fiber starting(void (*entry)(), char* stack_end) { return {stack_end - sizeof(void*), nullptr, entry}; }
};

// Jumping, with every register given up, keeps the processor's prediction of returns intact.
[[gnu::always_inline]] inline void switch_fiber(Fiber* from, Fiber* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, 0(%0)\n mov %%rbp, 8(%0)\n mov %%rax, 16(%0)\n"
      "mov 0(%1), %%rsp\n mov 8(%1), %%rbp\n jmp *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "memory", "cc");
}

}  // namespace emulator
