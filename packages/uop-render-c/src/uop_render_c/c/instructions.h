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

#if defined(__SSE2__)
UOP_INLINE i32x4 dot_i16_i32x4(i32x4 a, i32x4 b, i32x4 c) {
  return (i32x4)((u32x4)c + (u32x4)__builtin_ia32_pmaddwd128((i16x8)a, (i16x8)b));
}

#if defined(__AVXVNNI__)
UOP_INLINE i32x8 dot_i16_i32x8(i32x8 a, i32x8 b, i32x8 c) {
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}
#elif defined(__AVX2__)
UOP_INLINE i32x8 dot_i16_i32x8(i32x8 a, i32x8 b, i32x8 c) {
  i32x8 pairs; /* With a builtin, GCC would load a tile's operands again for each of its rows. */
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(c), "=x"(pairs) : "x"(a), "x"(b));
  return c;
}

#if defined(__AVX512VNNI__)
UOP_INLINE i32x16 dot_i16_i32x16(i32x16 a, i32x16 b, i32x16 c) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
#elif defined(__AVX512BW__)
UOP_INLINE i32x16 dot_i16_i32x16(i32x16 a, i32x16 b, i32x16 c) {
  __asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return (i32x16)((u32x16)c + (u32x16)a);
}

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
UOP_INLINE i32x4 dot_u8_i8_i32x4(i32x4 a, i32x4 b, i32x4 c) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
#elif defined(__AVXVNNI__)
UOP_INLINE i32x4 dot_u8_i8_i32x4(i32x4 a, i32x4 b, i32x4 c) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
UOP_INLINE i32x8 dot_u8_i8_i32x8(i32x8 a, i32x8 b, i32x8 c) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
#elif defined(__AVXVNNI__)
UOP_INLINE i32x8 dot_u8_i8_i32x8(i32x8 a, i32x8 b, i32x8 c) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

#if defined(__AVX512VNNI__)
UOP_INLINE i32x16 dot_u8_i8_i32x16(i32x16 a, i32x16 b, i32x16 c) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

#if defined(__AVX2__)
UOP_INLINE i32x4 dot_saturating_i32x4(i32x4 a, i32x4 b, i32x4 c) {
  __asm__("vpmaddubsw %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
  return dot_i16_i32x4(a, splat_i32x4(0x10001), c);
}

#if defined(__AVX2__)
UOP_INLINE i32x8 dot_saturating_i32x8(i32x8 a, i32x8 b, i32x8 c) {
  i32x8 ones = splat_i32x8(0x10001), pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+x"(c), "=&x"(pairs) : "x"(a), "x"(b), "x"(ones));
  return c;
}

#if defined(__AVX512BW__)
UOP_INLINE i32x16 dot_saturating_i32x16(i32x16 a, i32x16 b, i32x16 c) {
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return dot_i16_i32x16(a, splat_i32x16(0x10001), c);
}

#if defined(__ARM_FEATURE_DOTPROD)
UOP_INLINE i32x4 dot_i8_i32x4(i32x4 a, i32x4 b, i32x4 c) {
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(c) : "w"(a), "w"(b));
  return c;
}
