// Function qualifiers and small helpers that host and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FDE_INLINE __host__ __device__ __forceinline__
#define FDE_DEVICE __device__ __forceinline__
#define FDE_OUTLINE __device__ __noinline__
#define FDE_OUTLINE_ON_CPU FDE_DEVICE
#define FDE_UNROLL _Pragma("unroll")
#define FDE_UNROLL_BY(n) FDE_PRAGMA(unroll n)
#define FDE_UNROLL_ON_GPU_BY(n) FDE_UNROLL_BY(n)
#else
#define FDE_INLINE inline __attribute__((always_inline))
#define FDE_DEVICE inline __attribute__((always_inline))
#define FDE_OUTLINE __attribute__((noinline, flatten))
#define FDE_OUTLINE_ON_CPU FDE_OUTLINE
#define FDE_UNROLL _Pragma("GCC unroll 32")
#define FDE_UNROLL_BY(n) FDE_PRAGMA(GCC unroll n)
#define FDE_UNROLL_ON_GPU_BY(n) FDE_UNROLL_BY(1)
#endif
#define FDE_PRAGMA(text) _Pragma(#text)

namespace fdefast {

constexpr double kPi = 3.14159265358979323846;

// These three serve scalars and vectors alike.
template <class Mask, class V>
FDE_INLINE V select(Mask mask, V yes, V no) {
  return mask ? yes : no;
}
template <class V>
FDE_INLINE V lesser(V a, V b) {
  return b < a ? b : a;
}
template <class V>
FDE_INLINE V greater(V a, V b) {
  return a < b ? b : a;
}

template <class I>
FDE_INLINE constexpr I ceil_div(I n, int64_t divisor) {
  return (n + I(divisor) - 1) / I(divisor);
}
template <class I>
FDE_INLINE constexpr I round_up(I n, int64_t multiple) {
  return ceil_div(n, multiple) * I(multiple);
}

// a b, never fused with a following sum, for a result that must be Python's to the last bit.
FDE_INLINE double rounded_product(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#else
  const volatile double product = a * b;
  return product;
#endif
}

// A hint that this address will be read soon.
FDE_INLINE void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L1 [%0];" ::"l"(address));
#else
  __builtin_prefetch(address);
#endif
}

FDE_INLINE int log2_of(int power_of_two) {
#ifdef __CUDA_ARCH__
  return __ffs(power_of_two) - 1;
#else
  return __builtin_ctz(power_of_two);
#endif
}

}  // namespace fdefast
