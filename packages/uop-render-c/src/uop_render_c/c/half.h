/* f16 and bf16, held as their bits. Packing rounds to the nearest, and ties to even. */

UOP_INLINE f32xN unpack_bf16_u16xN(u16xN x) { return from_bits_f32xN((u32xN)widen_u16xN(x) << 16); }

UOP_INLINE u16xN pack_bf16_f32xN(f32xN x) {
  u32xN bits = bits_f32xN(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return low16_u32xN(select_u32xN(x != x, bits | 0x400000, rounded) >> 16);
}

UOP_INLINE f32xN unpack_f16_u16xN(u16xN x) {
  i32xN half = widen_u16xN(x), size = half & 0x7fff;
  u32xN moved = (u32xN)size << 13;
  u32xN bits = select_u32xN(size >= 0x7c00, moved | 0x7f800000, moved + ((127 - 15) << 23));
  bits = select_u32xN(size < 0x400, bits_f32xN(to_single_i32xN(size) * 0x1p-24f), bits);
  return from_bits_f32xN(bits | (u32xN)(half & 0x8000) << 16);
}

/* Hardware would keep some of a NaN's other bits, and so differ from the function below. */
UOP_INLINE f32xN one_nan_f32xN(f32xN x) {
  u32xN bits = bits_f32xN(x);
  return from_bits_f32xN(select_u32xN(x != x, (bits & 0x80000000) | 0x7fc00000, bits));
}

UOP_INLINE u16xN pack_f16_f32xN(f32xN x) {
  f32xN size = abs_f32xN(x);
  u32xN bits = bits_f32xN(size);
  u32xN half = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  /* Floats near 0.5 are 2^-24 apart, like subnormal halves, so the sum does the rounding. */
  half = select_u32xN(size < 0x1p-14f, bits_f32xN(size + 0.5f) - 0x3f000000, half);
  half = select_u32xN(size >= 65520.0f, splat_u32xN(0x7c00), half);
  half = select_u32xN(x != x, splat_u32xN(0x7e00), half);
  return low16_u32xN(half | (bits_f32xN(x) >> 16 & 0x8000));
}
