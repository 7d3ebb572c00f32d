/* Types, and helpers on scalars, in standard C. library.py explains T, U, S and LIBM. */

typedef float f32;

typedef double f64;

typedef int8_t i8;

typedef int16_t i16;

typedef int32_t i32;

typedef int64_t i64;

typedef uint8_t u8;

typedef uint16_t u16;

typedef uint32_t u32;

typedef uint64_t u64;

UOP_INLINE int uop_lowest(int seen, int code) { return seen < 0 || code < seen ? code : seen; }

UOP_INLINE int uop_either(int a, int b) { return b < 0 ? a : uop_lowest(a, b); }

UOP_INLINE int uop_spread(const struct uop_host *host, i32 n, uop_task *task, void *ctx,
                          char *scratch) {
  return host && n > 1 ? host->spread(host, task, ctx, n) : task(ctx, scratch, 0, n);
}

UOP_INLINE T div_T(T a, T b) { return b == 0 ? 0 : (u64)b + 1 == 0 ? (T)(0 - (U)a) : a / b; }

UOP_INLINE T mod_T(T a, T b) { return b == 0 || (u64)b + 1 == 0 ? 0 : a % b; }

UOP_INLINE T greater_T(T a, T b) { return a > b ? a : b; }

UOP_INLINE T lesser_T(T a, T b) { return a < b ? a : b; }

UOP_INLINE T max_T(T a, T b) {
  if (a == b) return signbit(a) ? b : a;
  return a != a ? a : a > b ? a : b;
}

UOP_INLINE T min_T(T a, T b) {
  if (a == b) return signbit(a) ? a : b;
  return a != a ? a : a < b ? a : b;
}

UOP_INLINE T relu_T(T x) { return greater_T(0, x) + 0; /* the sum turns -0 into +0 */ }

UOP_INLINE T abs_T(T x) { return LIBM(fabs)(x); }

UOP_INLINE T floor_T(T x) { return LIBM(floor)(x); }

UOP_INLINE T round_T(T x) { return LIBM(rint)(x); }

UOP_INLINE T sqrt_T(T x) { return LIBM(sqrt)(x); }

UOP_INLINE T fma_T(T a, T b, T c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return LIBM(fma)(a, b, c);
#else
  return a * b + c;
#endif
}

UOP_INLINE U bits_T(T x) { U bits; memcpy(&bits, &x, sizeof x); return bits; }

UOP_INLINE T from_bits_T(U bits) { T x; memcpy(&x, &bits, sizeof x); return x; }

UOP_INLINE f32 as_float_i32(i32 bits) { return from_bits_f32((u32)bits); }

UOP_INLINE f64 as_float_i64(i64 bits) { return from_bits_f64((u64)bits); }

UOP_INLINE i32 canonical_bits_f32(f32 x) { return x != x ? 0x7fc00000 : (i32)bits_f32(x); }

UOP_INLINE i64 canonical_bits_f64(f64 x) {
  return x != x ? 0x7ff8000000000000 : (i64)bits_f64(x);
}

/* These let one template serve scalars and vectors. */

UOP_INLINE T splat_T(T x) { return x; }

UOP_INLINE T select_T(int mask, T a, T b) { return mask ? a : b; }

UOP_INLINE int all_T(T mask) { return mask != 0; }

UOP_INLINE i32 widen_T(T x) { return x; }

UOP_INLINE u16 low16_T(T x) { return (u16)x; }

UOP_INLINE f32 to_single_T(T x) { return (f32)x; }

UOP_INLINE f64 to_double_T(T x) { return (f64)x; }

UOP_INLINE T libm_sin_T(T x) { return LIBM(sin)(x); }

UOP_INLINE T libm_cos_T(T x) { return LIBM(cos)(x); }
