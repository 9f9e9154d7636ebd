// Hands a kernel its arguments and its threadgroup variables.
#pragma once

#include "runtime.h"
#include "types.h"

namespace emulator {

template <typename T>
threadgroup T& threadgroup_variable(int variable) {
  return *reinterpret_cast<threadgroup T*>(threadgroup_address(variable, sizeof(T)));
}

template <typename T>
constexpr bool kBindable = false;
template <typename T>
constexpr bool kBindable<device T> = true;
template <typename T>
constexpr bool kBindable<constant T> = true;

// Each source of an argument has `get`, and `describe`, which notes how many bytes its buffer must hold.
template <int kIndex, typename Parameter>
struct FromBuffer {
  static_assert(kIndex < 0, "a kernel parameter needs an attribute, or must be a pointer or a reference");
};

template <int kIndex, typename T>
struct FromBuffer<kIndex, T*> {
  static_assert(kBindable<T>, "a buffer must be in the device or the constant address space");
  static T* get() { return reinterpret_cast<T*>(buffer_address(kIndex)); }
  static void describe(long* bytes) { bytes[kIndex] = 0; }
};

template <int kIndex, typename T>
struct FromBuffer<kIndex, T&> {
  static T& get() { return *FromBuffer<kIndex, T*>::get(); }
  static void describe(long* bytes) { bytes[kIndex] = sizeof(T); }
};

template <Input kInput, typename T>
struct FromInput {
  static_assert(__is_unsigned(typename Components<T>::Type), "a position or an index must be unsigned");
  static T get() {
    if constexpr (Components<T>::count == 1) {
      return input(kInput, 0);
    } else {
      T position;
      for (int axis = 0; axis < Components<T>::count; ++axis) position[axis] = input(kInput, axis);
      return position;
    }
  }
  static void describe(long*) {}
};

template <int kPosition, typename... Parameters>
__type_pack_element<kPosition, Parameters...> parameter(void (*)(Parameters...));

template <typename Kernel, Kernel* kKernel, typename... Sources>
struct Entry {
  static void run() { kKernel(Sources::get()...); }
  static void describe(long* bytes) { (Sources::describe(bytes), ...); }
};

}  // namespace emulator
