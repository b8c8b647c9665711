// A pack is what one team member works on at a time: on the CPU, one vector register.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "core/config.h"

namespace fdefast {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T Aligned __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
};

template <class T>
using Pack = typename VectorOf<T, kLanes<T>>::Aligned;

// The scalar type of a pack.
template <class V>
using Scalar = std::decay_t<decltype(std::declval<V>()[0])>;

template <class T>
FDE_DEVICE Pack<T> splat(T value) {
  return value - Pack<T>{};  // unlike x + 0, x - 0 is x for every x, so it costs nothing
}
template <class T>
FDE_DEVICE Pack<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, kLanes<T>>::Unaligned*>(from);
}
template <class T>
FDE_DEVICE void store(T* to, Pack<T> value) {
  *reinterpret_cast<typename VectorOf<T, kLanes<T>>::Unaligned*>(to) = value;
}

// The first `count` lanes, or all where there are that many; the others read as zero.
template <class T>
FDE_DEVICE Pack<T> load(const T* from, int64_t count) {
  if (count >= kLanes<T>) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#else
  Pack<T> value{};
  FDE_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) value[i] = from[i];
  }
  return value;
#endif
}
template <class T>
FDE_DEVICE void store(T* to, Pack<T> value, int64_t count) {
  if (count >= kLanes<T>) return store(to, value);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  FDE_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) to[i] = value[i];
  }
#endif
}

template <class V>
FDE_DEVICE Scalar<V> lane(V pack, int index) {
  return pack[index];
}

// The pack whose lane i is value(i).
template <class T, class F>
FDE_DEVICE Pack<T> make_pack(F value) {
  Pack<T> pack{};
  for (int i = 0; i < kLanes<T>; ++i) pack[i] = value(i);
  return pack;
}

// The first `count` lanes of a pack, and zero in the others.
template <class V>
FDE_DEVICE V first_lanes(V pack, int count) {
  using T = Scalar<V>;
  return select(make_pack<T>([](int i) { return i; }) < T(count), pack, V{});
}

namespace detail {

template <int First, class V, int... I>
FDE_DEVICE auto lanes_from(V v, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(v, v, (First + I)...);
}
template <int Half, class V>
FDE_DEVICE auto half(V v) {
  constexpr int kHalf = sizeof(V) / sizeof(v[0]) / 2;
  return lanes_from<Half * kHalf>(v, std::make_integer_sequence<int, kHalf>{});
}
template <class V, int... I>
FDE_DEVICE auto joined(V low, V high, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(low, high, I...);
}
template <int Half, class V, int... I>
FDE_DEVICE V interleaved(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int kCount = sizeof...(I);
  return __builtin_shufflevector(a, b, (Half * kCount / 2 + I / 2 + I % 2 * kCount)...);
}

}  // namespace detail

// Transposes a square of values, one pack to a row.
template <class V, int N>
FDE_DEVICE void transpose_square(V (&rows)[N]) {
  FDE_UNROLL
  for (int round = 0; round < __builtin_ctz(N); ++round) {
    V mixed[N];
    FDE_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      constexpr std::make_integer_sequence<int, N> kAll;
      mixed[2 * i] = detail::interleaved<0>(rows[i], rows[i + N / 2], kAll);
      mixed[2 * i + 1] = detail::interleaved<1>(rows[i], rows[i + N / 2], kAll);
    }
    FDE_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = mixed[i];
  }
}

template <class V>
FDE_DEVICE Scalar<V> sum_lanes(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(v[0])) {
    return v[0] + v[1];
  } else {
    return sum_lanes(detail::half<0>(v) + detail::half<1>(v));
  }
}

// The pack whose lane i is sum_lanes(rows[i]). It overwrites the rows.
template <class V, int N>
FDE_DEVICE V sums_of_lanes(V (&rows)[N]) {
  constexpr std::make_integer_sequence<int, N> kAll;
  FDE_UNROLL
  for (int half = N / 2; half > 0; half /= 2) {
    FDE_UNROLL
    for (int i = 0; i < half; ++i) {
      rows[i] = detail::interleaved<0>(rows[i], rows[i + half], kAll) +
                detail::interleaved<1>(rows[i], rows[i + half], kAll);
    }
  }
  return rows[0];
}

// Whether a comparison of packs holds in some lane.
template <class Mask>
FDE_DEVICE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
  return sum_lanes(mask) != 0;
#endif
}

// total = total * factor + term, lane by lane, in double; returns the new total, rounded.
FDE_DEVICE Pack<double> accumulate(double* total, double factor, Pack<double> term) {
  const Pack<double> sum = load(total) * factor + term;
  store(total, sum);
  return sum;
}
FDE_DEVICE Pack<float> accumulate(double* total, double factor, Pack<float> term) {
  using Half = VectorOf<float, kLanes<double>>::Aligned;
  auto part = [&](double* at, Half half) {
#if defined(__AVX512F__)
    const Pack<double> wide = _mm512_maskz_cvtps_pd(0xff, half);  // GCC would convert by quarters
#elif defined(__AVX2__)
    const Pack<double> wide = _mm256_cvtps_pd(half);
#else
    const Pack<double> wide = __builtin_convertvector(half, Pack<double>);
#endif
    return __builtin_convertvector(accumulate(at, factor, wide), Half);
  };
  return detail::joined(part(total, detail::half<0>(term)),
                        part(total + kLanes<double>, detail::half<1>(term)),
                        std::make_integer_sequence<int, kLanes<float>>{});
}

}  // namespace fdefast
