// Metal's scalar and vector types, and its type traits.
#pragma once

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using half = _Float16;
using bfloat = __bf16;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));

#define VECTORS_OF(T)     \
  using T##2 = vec<T, 2>; \
  using T##3 = vec<T, 3>; \
  using T##4 = vec<T, 4>
VECTORS_OF(char);
VECTORS_OF(uchar);
VECTORS_OF(short);
VECTORS_OF(ushort);
VECTORS_OF(int);
VECTORS_OF(uint);
VECTORS_OF(long);
VECTORS_OF(ulong);
VECTORS_OF(half);
VECTORS_OF(bfloat);
VECTORS_OF(float);

template <typename To, typename From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

namespace metal {

using ::vec;

template <typename T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
  constexpr operator T() const { return kValue; }
};
using true_type = integral_constant<bool, true>;
using false_type = integral_constant<bool, false>;

template <bool, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool kHolds, typename T = void>
using enable_if_t = typename enable_if<kHolds, T>::type;
template <bool kFirst, typename First, typename Second>
using conditional_t = __type_pack_element<kFirst, Second, First>;
template <typename T>
using remove_cv_t = __remove_cv(T);
template <typename T>
T&& declval();

template <typename A, typename B>
constexpr bool is_same_v = __is_same(A, B);
template <typename T>
constexpr bool is_floating_point_v = __is_same(T, float) || __is_same(T, half) || __is_same(T, bfloat);
template <typename T>
constexpr bool is_integral_v = __is_integral(T);
template <typename T>
constexpr bool is_scalar_v = __is_arithmetic(T);
template <typename T>
constexpr bool is_signed_v = __is_signed(T);
template <typename T>
constexpr bool is_unsigned_v = __is_unsigned(T);

template <typename T, size_t N>
struct array {
  T elements[N];
  constexpr T& operator[](size_t at) { return elements[at]; }
  constexpr const T& operator[](size_t at) const { return elements[at]; }
};

}  // namespace metal

namespace emulator {

template <typename T>
struct Components {
  using Type = T;
  static constexpr int count = 1;
};
template <typename T, int N>
struct Components<vec<T, N>> {
  using Type = T;
  static constexpr int count = N;
};

template <typename Vector, typename Part>
void append(Vector& vector, int& filled, Part part) {
  using Type = typename Components<Vector>::Type;
  if constexpr (Components<Part>::count == 1) {
    vector[filled++] = Type(part);
  } else {
    for (int at = 0; at < Components<Part>::count; ++at) vector[filled++] = Type(part[at]);
  }
}

// What `float4(...)` means. To clang, that would reinterpret the bits of one vector, and refuse several parts.
template <typename Vector, typename... Parts>
Vector construct(Parts... parts) {
  constexpr int given = (0 + ... + Components<Parts>::count);
  static_assert(given <= 1 || given == Components<Vector>::count, "no matching vector constructor");
  if constexpr (given == 1) {
    return Vector(typename Components<Vector>::Type(parts)...);
  } else if constexpr (sizeof...(Parts) == 1) {
    return (__builtin_convertvector(parts, Vector), ...);
  } else {
    Vector vector{};
    int filled = 0;
    (append(vector, filled, parts), ...);
    return vector;
  }
}

}  // namespace emulator
