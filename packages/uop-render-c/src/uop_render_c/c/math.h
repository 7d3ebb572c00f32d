/* f32 math for `fast` numerics, within 3 ulp with or without fused multiply-add. One text serves
   scalars and vectors, so both give the same bits. The polynomials are minimax fits of relative
   error. Clamps are written so that a NaN passes through them. */

UOP_INLINE f32xN clamp_f32xN(f32xN x, f32 low, f32 high) {
  return lesser_f32xN(splat_f32xN(high), greater_f32xN(splat_f32xN(low), x));
}

/* x * k + c */
UOP_INLINE f32xN scale_f32xN(f32xN x, f32 k, f32xN c) { return fma_f32xN(x, splat_f32xN(k), c); }

/* One step of Horner's rule. */
UOP_INLINE f32xN step_f32xN(f32xN p, f32xN x, f32 c) { return fma_f32xN(p, x, splat_f32xN(c)); }

/* Adding 1.5 * 2^23 rounds a float to an integer n, and leaves n in the low bits of the sum. With
   127 more, shifting those bits into the exponent gives 2^n. */
#define uop_rounder (0x1.8p23f + 127)

/* p * 2^n, given n + uop_rounder + 127. Two factors reach from the subnormals to infinity. */
UOP_INLINE f32xN times_power_f32xN(f32xN p, f32xN biased) {
  u32xN whole = bits_f32xN(biased), half = whole >> 1;
  return p * from_bits_f32xN(half << 23) * from_bits_f32xN((whole - half) << 23);
}

/* x - n * ln 2. The first part of ln 2 is so short that its product is exact. */
UOP_INLINE f32xN less_ln2_f32xN(f32xN x, f32xN n) {
  return scale_f32xN(n, -1.4286068e-6f, scale_f32xN(n, -0.693145751953125f, x));
}

/* (e^r - 1 - r) / r^2, for |r| <= ln 2 / 2. */
UOP_INLINE f32xN exp_tail_f32xN(f32xN r) {
  f32xN p = step_f32xN(splat_f32xN(0.0013870696f), r, 0.008366272f);
  return step_f32xN(step_f32xN(step_f32xN(p, r, 0.041667435f), r, 0.16666546f), r, 0.49999997f);
}

/* 2^f, for |f| <= 1 / 2. */
UOP_INLINE f32xN exp2_near_f32xN(f32xN f) {
  f32xN p = step_f32xN(step_f32xN(splat_f32xN(0.0001532931f), f, 0.001339097f), f, 0.009618499f);
  p = step_f32xN(step_f32xN(p, f, 0.055503596f), f, 0.24022648f);
  return step_f32xN(step_f32xN(p, f, 0.6931472f), f, 1);
}

UOP_INLINE f32xN exp2_f32xN(f32xN x) {
  x = clamp_f32xN(x, -200, 129);
  f32xN biased = x + (uop_rounder + 127);
  return times_power_f32xN(exp2_near_f32xN(x - (biased - (uop_rounder + 127))), biased);
}

UOP_INLINE f32xN exp_f32xN(f32xN x) {
  x = clamp_f32xN(x, -140, 89);
  f32xN biased = scale_f32xN(x, 1.442695f, splat_f32xN(uop_rounder + 127));
  f32xN r = less_ln2_f32xN(x, biased - (uop_rounder + 127));
  return times_power_f32xN(step_f32xN(step_f32xN(exp_tail_f32xN(r), r, 1), r, 1), biased);
}

/* With h = 2^(n-1), which cannot overflow, e^x - 1 is 2 * (h * (e^r - 1) + (h - 1/2)). */
UOP_INLINE f32xN expm1_f32xN(f32xN x) {
  f32xN y = clamp_f32xN(x, -20, 89);
  f32xN biased = scale_f32xN(y, 1.442695f, splat_f32xN(uop_rounder - 1));
  f32xN r = less_ln2_f32xN(y, biased - (uop_rounder - 1));
  f32xN h = from_bits_f32xN(bits_f32xN(biased) << 23);
  f32xN half = fma_f32xN(h, fma_f32xN(r * r, exp_tail_f32xN(r), r), h - 0.5f);
  return select_f32xN(abs_f32xN(x) < 0x1p-25f, x, half + half);
}

/* tanh x is q / (q + 2), where q = e^2x - 1. From 10 up, that rounds to 1. */
UOP_INLINE f32xN tanh_f32xN(f32xN x) {
  f32xN y = lesser_f32xN(splat_f32xN(10), abs_f32xN(x)) * 2;
  f32xN biased = scale_f32xN(y, 1.442695f, splat_f32xN(uop_rounder));
  f32xN r = scale_f32xN(biased - uop_rounder, -0.6931472f, y);
  f32xN power = from_bits_f32xN(bits_f32xN(biased) << 23);
  f32xN q = fma_f32xN(power, fma_f32xN(r * r, exp_tail_f32xN(r), r), power - 1);
  return flip_f32xN(q / (q + 2), x);
}

UOP_INLINE f32xN sigmoid_f32xN(f32xN x) {
  f32xN small = exp_f32xN(-abs_f32xN(x));
  return select_f32xN(x < 0, small, splat_f32xN(1)) / (small + 1);
}

static inline f64 sigmoid_f64(f64 x) {
  f64 small = exp(-fabs(x));
  return (x < 0 ? small : 1) / (small + 1);
}

/* Splits a positive x into m * 2^e, with m between sqrt(1/2) and sqrt(2). Returns m - 1. */
UOP_INLINE f32xN split_f32xN(f32xN x, f32xN *e) {
  u32xN bits = select_u32xN(x < 0x1p-126f, bits_f32xN(x * 0x1p23f) - (23 << 23), bits_f32xN(x));
  u32xN above = bits - 0x3f3504f3;
  *e = to_single_i32xN((i32xN)above >> 23);
  return from_bits_f32xN((above & 0x7fffff) + 0x3f3504f3) - 1;
}

/* (ln(1 + f) - f) / f^2, for an f from `split`. */
UOP_INLINE f32xN log_tail_f32xN(f32xN f) {
  f32xN p = step_f32xN(step_f32xN(splat_f32xN(0.087405376f), f, -0.14309868f), f, 0.14916763f);
  p = step_f32xN(step_f32xN(step_f32xN(p, f, -0.1657003f), f, 0.19962157f), f, -0.25001785f);
  return step_f32xN(step_f32xN(p, f, 0.33333948f), f, -0.4999999f);
}

/* `y`, unless the logarithm of x is a special case. */
UOP_INLINE f32xN log_limits_f32xN(f32xN x, f32xN y) {
  y = select_f32xN(x < INFINITY, y, x);
  y = select_f32xN(x == 0, splat_f32xN(-INFINITY), y);
  return select_f32xN(x < 0, splat_f32xN(NAN), y);
}

UOP_INLINE f32xN log_f32xN(f32xN x) {
  f32xN e, f = split_f32xN(x, &e);
  return log_limits_f32xN(x, scale_f32xN(e, 0.6931472f, fma_f32xN(f * f, log_tail_f32xN(f), f)));
}

UOP_INLINE f32xN log2_f32xN(f32xN x) {
  f32xN e, f = split_f32xN(x, &e), tail = f * f * log_tail_f32xN(f);
  return log_limits_f32xN(x, e + (f + scale_f32xN(f + tail, 0.44269504f, tail)));
}

/* The logarithm of the rounded 1 + x, plus what the rounding lost times the slope there. */
UOP_INLINE f32xN log1p_f32xN(f32xN x) {
  f32xN u = x + 1, e, f = split_f32xN(u, &e), lost = (x - (u - 1)) / u;
  f32xN y = scale_f32xN(e, 0.6931472f, fma_f32xN(f * f, log_tail_f32xN(f), lost) + f);
  return select_f32xN(x == 0, x, log_limits_f32xN(u, y));
}

/* Below 1, an odd polynomial. Above, 1 - 2^polynomial, which from 4 up rounds to 1. */
UOP_INLINE f32xN erf_f32xN(f32xN x) {
  f32xN a = lesser_f32xN(splat_f32xN(4), abs_f32xN(x)), t = a * a;
  f32xN p = step_f32xN(step_f32xN(splat_f32xN(-0.00056312163f), t, 0.004917484f), t, -0.026711227f);
  p = step_f32xN(step_f32xN(step_f32xN(p, t, 0.11280175f), t, -0.37612325f), t, 0.12837912f);
  f32xN q = step_f32xN(step_f32xN(splat_f32xN(-0.0016597382f), a, 0.021320501f), a, -0.12787251f);
  q = step_f32xN(step_f32xN(step_f32xN(q, a, -0.94422746f), a, -1.6121233f), a, -0.0038543819f);
  f32xN biased = q + uop_rounder, power = from_bits_f32xN(bits_f32xN(biased) << 23);
  f32xN far = step_f32xN(-power, exp2_near_f32xN(q - (biased - uop_rounder)), 1);
  return flip_f32xN(select_f32xN(a >= 1, far, fma_f32xN(p, a, a)), x);
}

/* Up to here, the multiples of pi that `wave` takes away are exact. The C library does the rest. */
#define uop_most_angle 0x1p20f

/* sin(a + turn * pi), for a >= 0. The nearest multiple of pi is taken away in f64, in two parts. */
UOP_INLINE f32xN wave_f32xN(f32xN a, f32 turn) {
  f64xN wide = to_double_f32xN(a);
  f64xN n = (wide * 0.3183098861837907 + (f64)turn + 0x1.8p52) - 0x1.8p52, k = n - (f64)turn;
  f32xN r = to_single_f64xN((wide - k * 0x1.921fb544p1) - k * 0x1.0b4611a626331p-33), t = r * r;
  f32xN p = step_f32xN(step_f32xN(splat_f32xN(2.6060538e-6f), t, -1.9809768e-4f), t, 0.008333069f);
  u32xN odd = bits_f32xN(to_single_f64xN(n) + 0x1.8p23f) << 31;
  return from_bits_f32xN(bits_f32xN(fma_f32xN(step_f32xN(p, t, -0.1666666f) * t, r, r)) ^ odd);
}

static f32xN sin_f32xN(f32xN x) {
  f32xN a = abs_f32xN(x), y = flip_f32xN(wave_f32xN(a, 0), x);
  if (all_i32xN(a < uop_most_angle)) return y;
  return select_f32xN(a < uop_most_angle, y, libm_sin_f32xN(x));
}

static f32xN cos_f32xN(f32xN x) {
  f32xN a = abs_f32xN(x), y = wave_f32xN(a, 0.5f);
  if (all_i32xN(a < uop_most_angle)) return y;
  return select_f32xN(a < uop_most_angle, y, libm_cos_f32xN(x));
}
