/* Single instructions that clang finds in the general definitions, and GCC does not.
   library.py closes each condition, with the general definition as its last branch.
   With 512 bits, -1 selects every lane and 4 is the current rounding mode.
   The most used are macros, which GCC expands sooner than it inlines a function. */

#if !defined(__clang__) && defined(__FMA__)
UOP_INLINE f32x4 fma_f32x4(f32x4 a, f32x4 b, f32x4 c) { return __builtin_ia32_vfmaddps(a, b, c); }
#elif !defined(__clang__) && defined(__aarch64__)
UOP_INLINE f32x4 fma_f32x4(f32x4 a, f32x4 b, f32x4 c) {
  return __builtin_aarch64_fmav4sf(a, b, c);
}

#if !defined(__clang__) && defined(__SSE2__)
UOP_INLINE f32x4 greater_f32x4(f32x4 a, f32x4 b) { return __builtin_ia32_maxps(a, b); }

#if !defined(__clang__) && defined(__SSE2__)
UOP_INLINE f32x4 lesser_f32x4(f32x4 a, f32x4 b) { return __builtin_ia32_minps(a, b); }

#if !defined(__clang__) && defined(__SSE2__)
UOP_INLINE f32x4 sqrt_f32x4(f32x4 x) { return __builtin_ia32_sqrtps(x); }
#elif !defined(__clang__) && defined(__aarch64__)
UOP_INLINE f32x4 sqrt_f32x4(f32x4 x) { return __builtin_aarch64_sqrtv4sf(x); }

#if !defined(__clang__) && defined(__FMA__)
#define fma_f32x8(...) __builtin_ia32_vfmaddps256(__VA_ARGS__)

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f32x8 greater_f32x8(f32x8 a, f32x8 b) { return __builtin_ia32_maxps256(a, b); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f32x8 lesser_f32x8(f32x8 a, f32x8 b) { return __builtin_ia32_minps256(a, b); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f32x8 sqrt_f32x8(f32x8 x) { return __builtin_ia32_sqrtps256(x); }

#if !defined(__clang__) && defined(__AVX512F__)
#define fma_f32x16(...) __builtin_ia32_vfmaddps512_mask(__VA_ARGS__, -1, 4)

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f32x16 greater_f32x16(f32x16 a, f32x16 b) {
  return __builtin_ia32_maxps512_mask(a, b, a, -1, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f32x16 lesser_f32x16(f32x16 a, f32x16 b) {
  return __builtin_ia32_minps512_mask(a, b, a, -1, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f32x16 sqrt_f32x16(f32x16 x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); }

#if !defined(__clang__) && defined(__AVX512DQ__)
UOP_INLINE f32x16 max_f32x16(f32x16 a, f32x16 b) {
  /* Comparison 7 finds the lanes with no NaN, and range 5 is the greater. The rest get a NaN. */
  unsigned short ordered = __builtin_ia32_cmpps512_mask(a, b, 7, -1, 4);
  return __builtin_ia32_rangeps512_mask(a, b, 5, (f32x16)splat_i32x16(-1), ordered, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f32x16 floor_f32x16(f32x16 x) { return __builtin_ia32_rndscaleps_mask(x, 9, x, -1, 4); }

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f32x16 round_f32x16(f32x16 x) { return __builtin_ia32_rndscaleps_mask(x, 8, x, -1, 4); }

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f32x16 times_power_f32x16(f32x16 p, f32x16 biased) {
  return __builtin_ia32_scalefps512_mask(p, biased - (uop_rounder + 127), p, -1, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f64x16 to_double_i32x16(i32x16 x) { /* At -O0, GCC 12 crashes on the whole vector. */
  return join_f64x16(to_double_i32x8(half_i32x16(x, 0)), to_double_i32x8(half_i32x16(x, 1)));
}

#if !defined(__clang__) && defined(__AVX512DQ__)
UOP_INLINE int all_i32x16(i32x16 mask) { return __builtin_ia32_cvtd2mask512(mask) == 0xffff; }

#if !defined(__clang__) && defined(__AVX512DQ__)
UOP_INLINE int all_i64x8(i64x8 mask) {
  typedef long long words __attribute__((vector_size(64)));
  return __builtin_ia32_cvtq2mask512((words)mask) == 0xff;
}

#if !defined(__clang__) && defined(__FMA__)
UOP_INLINE f64x2 fma_f64x2(f64x2 a, f64x2 b, f64x2 c) { return __builtin_ia32_vfmaddpd(a, b, c); }
#elif !defined(__clang__) && defined(__aarch64__)
UOP_INLINE f64x2 fma_f64x2(f64x2 a, f64x2 b, f64x2 c) {
  return __builtin_aarch64_fmav2df(a, b, c);
}

#if !defined(__clang__) && defined(__SSE2__)
UOP_INLINE f64x2 greater_f64x2(f64x2 a, f64x2 b) { return __builtin_ia32_maxpd(a, b); }

#if !defined(__clang__) && defined(__SSE2__)
UOP_INLINE f64x2 lesser_f64x2(f64x2 a, f64x2 b) { return __builtin_ia32_minpd(a, b); }

#if !defined(__clang__) && defined(__SSE2__)
UOP_INLINE f64x2 sqrt_f64x2(f64x2 x) { return __builtin_ia32_sqrtpd(x); }
#elif !defined(__clang__) && defined(__aarch64__)
UOP_INLINE f64x2 sqrt_f64x2(f64x2 x) { return __builtin_aarch64_sqrtv2df(x); }

#if !defined(__clang__) && defined(__FMA__)
UOP_INLINE f64x4 fma_f64x4(f64x4 a, f64x4 b, f64x4 c) {
  return __builtin_ia32_vfmaddpd256(a, b, c);
}

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f64x4 greater_f64x4(f64x4 a, f64x4 b) { return __builtin_ia32_maxpd256(a, b); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f64x4 lesser_f64x4(f64x4 a, f64x4 b) { return __builtin_ia32_minpd256(a, b); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f64x4 sqrt_f64x4(f64x4 x) { return __builtin_ia32_sqrtpd256(x); }

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f64x8 fma_f64x8(f64x8 a, f64x8 b, f64x8 c) {
  return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f64x8 greater_f64x8(f64x8 a, f64x8 b) {
  return __builtin_ia32_maxpd512_mask(a, b, a, -1, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f64x8 lesser_f64x8(f64x8 a, f64x8 b) {
  return __builtin_ia32_minpd512_mask(a, b, a, -1, 4);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE f64x8 sqrt_f64x8(f64x8 x) { return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f32x8 floor_f32x8(f32x8 x) { return __builtin_ia32_roundps256(x, 9); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE f32x8 round_f32x8(f32x8 x) { return __builtin_ia32_roundps256(x, 8); }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE i32x8 either_nan_f32x8(f32x8 a, f32x8 b) {
  return (i32x8)__builtin_ia32_cmpps256(a, b, 3);
}

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE int all_i32x8(i32x8 mask) { return __builtin_ia32_movmskps256((f32x8)mask) == 255; }

#if !defined(__clang__) && defined(__AVX__)
UOP_INLINE int all_i64x4(i64x4 mask) { return __builtin_ia32_movmskpd256((f64x4)mask) == 15; }

#if !defined(__clang__) && defined(__AVX2__)
UOP_INLINE i32x8 widen_u8x8(u8x8 x) {
  typedef char bytes __attribute__((vector_size(16)));
  return __builtin_ia32_pmovzxbd256((bytes)(i64x2){(i64)x, 0});
}

#if !defined(__clang__) && defined(__AVX2__)
UOP_INLINE i32x8 widen_i8x8(i8x8 x) {
  typedef char bytes __attribute__((vector_size(16)));
  return __builtin_ia32_pmovsxbd256((bytes)(i64x2){(i64)x, 0});
}

#if !defined(__clang__) && defined(__AVX2__)
UOP_INLINE i32x8 widen_i16x8(i16x8 x) { return __builtin_ia32_pmovsxwd256(x); }

#if !defined(__clang__) && defined(__AVX2__)
UOP_INLINE i32x8 widen_u16x8(u16x8 x) { return __builtin_ia32_pmovzxwd256((i16x8)x); }

#if !defined(__clang__) && defined(__AVX2__)
UOP_INLINE u8x8 low8_i32x8(i32x8 x) {
  x &= 255;
  i16x8 words = __builtin_ia32_packssdw128(__builtin_ia32_vextractf128_si256(x, 0),
                                           __builtin_ia32_vextractf128_si256(x, 1));
  return (u8x8)((i64x2)__builtin_ia32_packuswb128(words, words))[0];
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE i32x16 widen_u8x16(u8x16 x) {
  typedef char bytes __attribute__((vector_size(16)));
  return __builtin_ia32_pmovzxbd512_mask((bytes)x, (i32x16){0}, -1);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE i32x16 widen_i8x16(i8x16 x) {
  typedef char bytes __attribute__((vector_size(16)));
  return __builtin_ia32_pmovsxbd512_mask((bytes)x, (i32x16){0}, -1);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE i32x16 widen_i16x16(i16x16 x) {
  return __builtin_ia32_pmovsxwd512_mask(x, (i32x16){0}, -1);
}

#if !defined(__clang__) && defined(__AVX512F__)
UOP_INLINE i32x16 widen_u16x16(u16x16 x) {
  return __builtin_ia32_pmovzxwd512_mask((i16x16)x, (i32x16){0}, -1);
}
