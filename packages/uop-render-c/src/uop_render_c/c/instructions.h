/* Instructions that no compiler finds in the general definitions. As in gcc.h, library.py closes
   each condition, with the general definition as its last branch. */

#if defined(__F16C__)
UOP_INLINE f32x4 unpack_f16_u16x4(u16x4 x) {
  return __builtin_ia32_vcvtph2ps((i16x8)(i64x2){(i64)x, 0});
}
#elif defined(__aarch64__)
UOP_INLINE f32x4 unpack_f16_u16x4(u16x4 x) {
  f32x4 y;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(y) : "w"(x));
  return y;
}

#if defined(__F16C__)
UOP_INLINE f32x8 unpack_f16_u16x8(u16x8 x) { return __builtin_ia32_vcvtph2ps256((i16x8)x); }

#if defined(__AVX512F__)
UOP_INLINE f32x16 unpack_f16_u16x16(u16x16 x) {
  return __builtin_ia32_vcvtph2ps512_mask((i16x16)x, (f32x16){0}, -1, 4);
}

#if defined(__F16C__)
UOP_INLINE u16x4 pack_f16_f32x4(f32x4 x) {
  return (u16x4)((i64x2)__builtin_ia32_vcvtps2ph(one_nan_f32x4(x), 0))[0];
}
#elif defined(__aarch64__)
UOP_INLINE u16x4 pack_f16_f32x4(f32x4 x) {
  u16x4 y;
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(y) : "w"(one_nan_f32x4(x)));
  return y;
}

#if defined(__F16C__)
UOP_INLINE u16x8 pack_f16_f32x8(f32x8 x) {
  return (u16x8)__builtin_ia32_vcvtps2ph256(one_nan_f32x8(x), 0);
}

#if defined(__AVX512F__)
UOP_INLINE u16x16 pack_f16_f32x16(f32x16 x) {
  return (u16x16)__builtin_ia32_vcvtps2ph512_mask(one_nan_f32x16(x), 0, (i16x16){0}, -1);
}
