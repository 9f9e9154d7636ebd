// How a kernel is written: a function template over the element type, with tensors and scalars as parameters.
//
//   template <class T> void scale(Tensor<T> x, float factor) { ... }
//   FERRUM_KERNEL(scale)
//
// Its planner returns `native.launch("scale", x, factor)`. The parameter list is the only record of the arguments.
#pragma once

#include <algorithm>
#include <tuple>

#include "runtime/runtime.h"
#include "runtime/simd.h"

namespace ferrum::FERRUM_ISA {

constexpr Int ceil_div(Int value, Int divisor) { return (value + divisor - 1) / divisor; }
constexpr Int round_up(Int value, Int multiple) { return ceil_div(value, multiple) * multiple; }

// Strides count elements. An absent tensor has no data and no dimensions.
template <class T>
struct Tensor {
  T* data;
  Int rank;
  const Int* shape;
  const Int* strides;

  explicit operator bool() const { return rank > 0; }

  // The address at the given leading indices.
  template <class... Index>
  FERRUM_INLINE T* at(Index... index) const {
    Int offset = 0, axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data + offset;
  }
};

// A tensor that may hold one of several types, which differ in size.
struct Untyped : Tensor<const char> {
  Int itemsize;

  template <class T>
  Tensor<const T> as() const {
    return {reinterpret_cast<const T*>(data), rank, shape, strides};
  }
};

// A tensor of int32 or int64 values.
struct Indices : Untyped {
  template <class... Index>
  FERRUM_INLINE Int operator()(Index... index) const {
    Int offset = 0, axis = 0;
    ((offset += index * strides[axis++]), ...);
    return itemsize == 4 ? read<std::int32_t>(data + 4 * offset) : read<Int>(data + 8 * offset);
  }

  // Checks every value of a vector.
  void check(const char* op, const char* argument, Int low, Int high) const {
    for (Int index = 0; index < shape[0]; ++index) check_index(op, argument, (*this)(index), low, high);
  }
};

// Memory that a kernel's threads share. A kernel that has one as its last parameter is first called with no memory
// and no data: it takes what it needs and returns as soon as it finds the workspace `measuring`.
struct Workspace {
  char* base;
  bool measuring;
  Int used = 0;

  template <class T>
  T* take(Int count) {
    const Int start = round_up(used, CACHE_LINE);
    used = start + count * sizeof(T);
    return measuring ? nullptr : reinterpret_cast<T*>(base + start);
  }
};

// A workspace of up to this many bytes lies on the stack, since allocating it would take longer than the kernel.
#if defined(__SANITIZE_ADDRESS__)
constexpr Int SMALL_WORKSPACE = 1;  // so that each gets an allocation of exactly its size
#else
constexpr Int SMALL_WORKSPACE = 16384;
#endif

// Less work than this many elements is not worth handing to another thread.
constexpr Int TASK_ELEMENTS = 16384;

// Calls `body(0 .. count - 1)` on all threads. `elements` is roughly what one call touches.
template <class Body>
void parallel(Int count, Int elements, const Body& body) {
  const Int grain = ceil_div(TASK_ELEMENTS, std::max<Int>(elements, 1));
  const auto task = [&](Int index) FERRUM_NOINLINE {
    for (Int at = index * grain, end = std::min(at + grain, count); at < end; ++at) body(at);
  };
  if (count < 2 * grain) {
    task(0);
    return task(1);
  }
  const auto run = [](const void* context, Int index) { (*static_cast<decltype(task)*>(context))(index); };
  run_tasks(ceil_div(count, grain), run, &task);
}

// Calls `body(row, start, length)` on all threads, for pieces that cover a matrix.
template <class Body>
void parallel_pieces(Int rows, Int width, const Body& body) {
  const Int pieces = ceil_div(width, TASK_ELEMENTS);
  parallel(rows * pieces, std::min(width, TASK_ELEMENTS), [&](Int index) {
    const Int row = pieces == 1 ? index : index / pieces, start = (index - row * pieces) * TASK_ELEMENTS;
    body(row, start, std::min(width - start, TASK_ELEMENTS));
  });
}

// Decodes arguments. A scalar is a tag and a value; a tensor is its element size, rank, shape and strides.
struct Arguments {
  static constexpr Int INTEGER = -1, REAL = -2;
  Call call;
  char* small_workspace;
  Workspace workspace{};

  template <class T>
  void next(Tensor<T>& tensor, Int itemsize = sizeof(T)) {
    const Int given = *call.words++, rank = *call.words++;
    if (given != itemsize && given != 0) bad_signature();
    tensor = {call.pointers ? static_cast<T*>(*call.pointers++) : nullptr, rank, call.words, call.words + rank};
    call.words += 2 * rank;
  }

  void next(Untyped& tensor) {
    tensor.itemsize = *call.words;
    next(tensor, tensor.itemsize);
  }

  void next(Indices& indices) {
    indices.itemsize = *call.words == 4 ? 4 : 8;
    next(indices, indices.itemsize);
  }

  template <class Scalar>
  void next(Scalar& scalar) {
    constexpr bool real = std::is_floating_point_v<Scalar>;
    if constexpr (std::is_class_v<Scalar>) {  // of Ints, given one by one
      Int fields[sizeof(Scalar) / sizeof(Int)];
      for (Int& field : fields) next(field);
      std::memcpy(&scalar, fields, sizeof scalar);
    } else {
      if (*call.words++ != (real ? REAL : INTEGER)) bad_signature();
      scalar = static_cast<Scalar>(read<std::conditional_t<real, double, Int>>(call.words++));
    }
  }

  template <class Parameter>
  Parameter next() {
    if constexpr (std::is_same_v<Parameter, Workspace&>) {
      char* given = call.pointers ? static_cast<char*>(*call.pointers) : nullptr;
      workspace = {given ? given : small_workspace, !call.pointers};
      return workspace;
    } else {
      Parameter value;
      next(value);
      return value;
    }
  }
};

template <class... Parameters>
Int invoke(void (*kernel)(Parameters...), Call call) {
  alignas(CACHE_LINE) char small_workspace[SMALL_WORKSPACE];
  Arguments arguments{call, small_workspace};
  std::tuple<Parameters...> values{arguments.next<Parameters>()...};
  if (*arguments.call.words != 0) bad_signature();
  if (call.pointers || arguments.workspace.measuring) std::apply(kernel, values);
  return arguments.workspace.used > SMALL_WORKSPACE ? arguments.workspace.used : 0;
}

}  // namespace ferrum::FERRUM_ISA

#define FERRUM_JOIN(isa, name) ferrum_##isa##_##name
#define FERRUM_SYMBOL(isa, name) FERRUM_JOIN(isa, name)
#define FERRUM_ENTRY(name, kernel) \
  FERRUM_EXPORT Int FERRUM_SYMBOL(FERRUM_ISA, name)(Call call) { return invoke(kernel, call); }

// Exports a kernel for each float type, under names like `ferrum_avx2_softmax_float16`.
#define FERRUM_KERNEL(name)                   \
  FERRUM_ENTRY(name##_float32, name<float>)   \
  FERRUM_ENTRY(name##_float16, name<Float16>) \
  FERRUM_ENTRY(name##_bfloat16, name<BFloat16>)
