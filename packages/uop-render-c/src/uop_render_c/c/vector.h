/* Helpers on vectors, for any machine. library.py explains T, U, S, xN, xH and EACH.
   A mask has -1 or 0 in each lane, as a comparison of vectors gives. */

typedef T TxN __attribute__((vector_size(N * sizeof(T))));

typedef T unaligned_TxN __attribute__((vector_size(N * sizeof(T)), aligned(1), may_alias));

#define at_TxN(pointer) (*(unaligned_TxN *)(pointer))

#define lanes_TxN ((TxN){EACH(L)})

#if defined(__clang__) || __GNUC__ >= 12
#define shuffle_TxN(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define shuffle_TxN(a, b, ...) __builtin_shuffle(a, b, (SxN){__VA_ARGS__})
#endif

/* base + offset, which need not lie inside the array. The compiler forgets how it was made. */
UOP_INLINE const T *pin_T(const T *base, int64_t offset) {
  const T *row = (const T *)((uintptr_t)base + (uintptr_t)offset * sizeof(T));
  __asm__("" : "+r"(row));
  return row;
}

UOP_INLINE TxN splat_TxN(T x) { return (TxN){EACH(x)}; }

UOP_INLINE TxN select_TxN(SxN mask, TxN a, TxN b) {
  return (TxN)((mask & (SxN)a) | (~mask & (SxN)b));
}

UOP_INLINE int all_TxN(TxN mask) {
  T all = -1;
  for (int k = 0; k < N; k++) all &= mask[k];
  return all != 0;
}

UOP_INLINE SxN less_TxN(TxN a, TxN b) { return a < b; }

UOP_INLINE SxN equal_TxN(TxN a, TxN b) { return a == b; }

UOP_INLINE SxN differs_TxN(TxN a, TxN b) { return a != b; }

UOP_INLINE TxH half_TxN(TxN x, int which) {
  return (union { TxN whole; TxH halves[2]; }){x}.halves[which];
}

UOP_INLINE TxN join_TxN(TxH low, TxH high) {
  return (union { TxH halves[2]; TxN whole; }){{low, high}}.whole;
}

UOP_INLINE TxN greater_TxN(TxN a, TxN b) { return select_TxN(a > b, a, b); }

UOP_INLINE TxN lesser_TxN(TxN a, TxN b) { return select_TxN(a < b, a, b); }

UOP_INLINE SxN either_nan_TxN(TxN a, TxN b) { return (a != a) | (b != b); }

/* The two orders differ only for zeros, where AND picks +0, and NaN, which the mask restores. */
UOP_INLINE TxN max_TxN(TxN a, TxN b) {
  return (TxN)(((SxN)greater_TxN(a, b) & (SxN)greater_TxN(b, a)) | either_nan_TxN(a, b));
}

/* The two orders differ only for zeros and NaN, and OR keeps both -0 and NaN. */
UOP_INLINE TxN min_TxN(TxN a, TxN b) {
  return (TxN)((SxN)lesser_TxN(a, b) | (SxN)lesser_TxN(b, a));
}

UOP_INLINE TxN relu_TxN(TxN x) { return (TxN)(~(x <= 0) & (SxN)x); }

UOP_INLINE TxN abs_TxN(TxN x) { return (TxN)((UxN)x & ((U)-1 >> 1)); }

/* `x`, negated where `sign` is negative. */
UOP_INLINE TxN flip_TxN(TxN x, TxN sign) {
  return from_bits_TxN(bits_TxN(x) ^ (bits_TxN(sign) & ~((U)-1 >> 1)));
}

/* From `big` up every float is an integer, so adding it rounds. */
UOP_INLINE TxN round_TxN(TxN x) {
  const T big = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  TxN size = abs_TxN(x);
  return select_TxN(size < big, flip_TxN((size + big) - big, x), x);
}

UOP_INLINE TxN floor_TxN(TxN x) {
  TxN nearest = round_TxN(x);
  return select_TxN(nearest > x, nearest - 1, nearest);
}

UOP_INLINE TxN sqrt_TxN(TxN x) { return (TxN){EACH(LIBM(sqrt)(x[L]))}; }

UOP_INLINE TxN fma_TxN(TxN a, TxN b, TxN c) {
#if defined(__clang__)
#pragma STDC FP_CONTRACT ON
#elif defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  for (int k = 0; k < N; k++) c[k] = fma_T(a[k], b[k], c[k]);
  return c;
#endif
  return a * b + c;
}

UOP_INLINE UxN bits_TxN(TxN x) { return (UxN)x; }

UOP_INLINE TxN from_bits_TxN(UxN bits) { return (TxN)bits; }

UOP_INLINE f32xN as_float_i32xN(i32xN bits) { return (f32xN)bits; }

UOP_INLINE f64xN as_float_i64xN(i64xN bits) { return (f64xN)bits; }

UOP_INLINE SxN canonical_bits_TxN(TxN x) {
  return select_SxN(x != x, splat_SxN(canonical_bits_T(NAN)), (SxN)x);
}

UOP_INLINE i32xN widen_TxN(TxN x) { return __builtin_convertvector(x, i32xN); }

UOP_INLINE u8xN low8_TxN(TxN x) { return __builtin_convertvector(x, u8xN); }

UOP_INLINE u16xN low16_TxN(TxN x) { return __builtin_convertvector(x, u16xN); }

UOP_INLINE f32xN to_single_TxN(TxN x) { return __builtin_convertvector(x, f32xN); }

UOP_INLINE f64xN to_double_TxN(TxN x) { return __builtin_convertvector(x, f64xN); }

static TxN libm_sin_TxN(TxN x) { return (TxN){EACH(LIBM(sin)(x[L]))}; }

static TxN libm_cos_TxN(TxN x) { return (TxN){EACH(LIBM(cos)(x[L]))}; }
