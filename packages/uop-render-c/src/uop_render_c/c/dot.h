/* c plus the dot product of the bytes, or the halves, of a and b. The sums wrap.
   These serve any machine; instructions.h has the instructions that make them worth using. */

UOP_INLINE u32xN signed_part_i32xN(i32xN x, int first, int bits) {
  u32xN sign = splat_u32xN(1u << (bits - 1));
  return (((u32xN)x >> first & (2 * sign - 1)) ^ sign) - sign;
}

UOP_INLINE i32xN dot_u8_i8_i32xN(i32xN a, i32xN b, i32xN c) {
  u32xN sum = (u32xN)c;
  for (int k = 0; k < 32; k += 8) sum += ((u32xN)a >> k & 255) * signed_part_i32xN(b, k, 8);
  return (i32xN)sum;
}

UOP_INLINE i32xN dot_saturating_i32xN(i32xN a, i32xN b, i32xN c) {
  for (int k = 0; k < 32; k += 16) {
    i32xN pair = dot_u8_i8_i32xN(a >> k & 0xffff, b >> k, splat_i32xN(0));
    pair = lesser_i32xN(greater_i32xN(pair, splat_i32xN(-32768)), splat_i32xN(32767));
    c = (i32xN)((u32xN)c + (u32xN)pair);
  }
  return c;
}

UOP_INLINE i32xN dot_i8_i32xN(i32xN a, i32xN b, i32xN c) {
  u32xN sum = (u32xN)c;
  for (int k = 0; k < 32; k += 8) sum += signed_part_i32xN(a, k, 8) * signed_part_i32xN(b, k, 8);
  return (i32xN)sum;
}

UOP_INLINE i32xN dot_i16_i32xN(i32xN a, i32xN b, i32xN c) {
  u32xN sum = (u32xN)c;
  for (int k = 0; k < 32; k += 16) sum += signed_part_i32xN(a, k, 16) * signed_part_i32xN(b, k, 16);
  return (i32xN)sum;
}
